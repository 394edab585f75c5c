"""Deep Gradient Compression (Lin et al., arXiv 1712.01887), and error feedback for other optimizers."""

from shardplan.dgc.ddp import attach
from shardplan.dgc.feedback import ErrorFeedback
from shardplan.dgc.momentum import DGCMomentum, dgc_momentum
from shardplan.ir.compression import Compression

__all__ = ["Compression", "DGCMomentum", "ErrorFeedback", "attach", "dgc_momentum"]
