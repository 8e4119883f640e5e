from .bundle import Checkpoint as Checkpoint
from .bundle import Tokenizer as Tokenizer
from .huggingface.export import export_marian as export_marian
from .huggingface.loading import load_pretrained as load_pretrained
from .operators import load_operator as load_operator
from .operators import save_operator as save_operator
