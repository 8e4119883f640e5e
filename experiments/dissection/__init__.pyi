from .geometry import anisotropy as anisotropy
from .geometry import bias_rank as bias_rank
from .geometry import compare_models as compare_models
from .geometry import importance as importance
from .geometry import linearity as linearity
from .tasks import probe_labels as probe_labels
from .tasks import probe_masked_words as probe_masked_words
from .tasks import probe_senses as probe_senses
