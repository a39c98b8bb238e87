"""List the ways in which a model is run. To add one, add a file here and an entry below."""

from narrowcast.workloads.base import Usage, Workload
from narrowcast.workloads.ctc import Ctc
from narrowcast.workloads.decoder import Decoder
from narrowcast.workloads.seq2seq import Seq2Seq
from narrowcast.workloads.single import Single
from narrowcast.workloads.streaming import SingleSteps, Streaming
from narrowcast.workloads.variants import Variants

WORKLOADS: list[type[Workload]] = [Seq2Seq, Decoder, Streaming, SingleSteps, Ctc, Variants, Single]


def choose_workload(usage: Usage) -> Workload:
    """Return the first workload that accepts the model. More specific ones are listed first."""
    return next(kind(usage) for kind in WORKLOADS if kind.accepts(usage))
