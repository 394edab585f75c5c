"""Deep Gradient Compression (Lin et al., arXiv 1712.01887), and error feedback for other optimizers."""

from shardplan.core.compression import Compression
from shardplan.dgc.ddp import attach
from shardplan.dgc.feedback import ErrorFeedback
from shardplan.dgc.momentum import DGCMomentum, dgc_momentum

__all__ = ["Compression", "DGCMomentum", "ErrorFeedback", "attach", "dgc_momentum"]
