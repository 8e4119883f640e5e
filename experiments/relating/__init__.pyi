from .api import attribute_lens as attribute_lens
from .api import estimate_operator as estimate_operator
from .api import generate_edited as generate_edited
from .api import predict_objects as predict_objects
from .facts import Relation as Relation
from .facts import read_relation as read_relation
from .lens import Lens as Lens
