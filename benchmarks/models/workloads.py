"""The models, their input shapes and the contenders."""

from dataclasses import dataclass

OURS = "stridewise"
FROZEN = "frozen"  # Inductor with the weights as constants, which it packs once. It can't train.
CONTENDERS = ("eager", "aot_eager", "inductor", FROZEN, OURS)
RACERS = ("eager", "inductor", FROZEN, OURS)

REFERENCE_VARIABLE = "STRIDEWISE_BENCH_REFERENCE"  # tells a worker which file holds eager's results

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload:
    name: str
    checkpoint: str  # on Hugging Face
    loader: str  # a class of `transformers`
    shape: tuple[int, ...]  # of the token ids or the pixels
    training: bool = False  # forward and backward, with dropout on
    decoded: int = 0  # tokens that follow the prompt one by one, with a cache of keys and values
    target: float = 1.0  # the speed-up


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("minilm_8x128", _MINILM, "AutoModel", (8, 128)),
        Workload("minilm_1x16", _MINILM, "AutoModel", (1, 16), target=2),
        Workload("distilgpt2_1x128", "distilbert/distilgpt2", "AutoModelForCausalLM", (1, 128), target=1.3),
        Workload("smollm2_1x16", _SMOLLM, "AutoModelForCausalLM", (1, 16), target=2),
        Workload("smollm2_decoding", _SMOLLM, "AutoModelForCausalLM", (1, 32), decoded=16, target=2),
        Workload("resnet50", "microsoft/resnet-50", "AutoModelForImageClassification", (1, 3, 224, 224)),
        Workload("minilm_training", _MINILM, "AutoModel", (8, 128), training=True, target=1.5),
    )
}
