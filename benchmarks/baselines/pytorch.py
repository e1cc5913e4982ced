"""The PyTorch baseline on the CPU."""

from benchmarks.baselines import preprocessing
from benchmarks.baselines.preprocessing import THREAD_COUNT

TIMM_NAMES = {"resnet18": "resnet18.tv_in1k", "resnet50": "resnet50.tv_in1k"}


def load_torch_network(name):
    """Load the zoo weights into the torchvision module, which starts faster than timm's."""
    import torch
    import torchvision
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from safetensors.torch import load_file

    torch.set_num_threads(THREAD_COUNT)
    source = f"timm/{TIMM_NAMES[name]}", "model.safetensors"
    with torch.device("meta"):
        network = torchvision.models.get_model(name)
    weights = load_file(try_to_load_from_cache(*source) or hf_hub_download(*source))
    network.load_state_dict(weights, assign=True)
    return network.eval().to(memory_format=torch.channels_last)


def create_pytorch_pipeline(name):
    import torch
    from pytorch_ood.detector import EnergyBased

    network, detector = load_torch_network(name), EnergyBased(None)

    @torch.inference_mode()
    def classify_frames(frames):
        preprocessing.set_torch_threads(THREAD_COUNT)
        logits = network(
            torch.cat([preprocessing.preprocess_with_torchvision(frame) for frame in frames])
        )
        return logits.argmax(1).numpy(), -detector.predict_logits(logits).numpy()

    return classify_frames
