"""Published models for the checks and benchmarks. They are downloaded or exported on first use.

Exporting needs `optimum-cli` (pip install "optimum-onnx[onnxruntime]"), which may live in an
environment of its own. GenAI's builder needs PyTorch and transformers.
"""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

EXPORTS = Path(__file__).parents[1] / "build" / "models"
_TASKS = {
    "distilbert/distilgpt2": "text-generation-with-past",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "text-generation-with-past",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "text-classification",
    "sentence-transformers/all-MiniLM-L6-v2": "feature-extraction",
    "sentence-transformers/all-mpnet-base-v2": "feature-extraction",
    "google-t5/t5-small": "text2text-generation-with-past",
    "google/vit-base-patch16-224": "image-classification",
    "openai/whisper-tiny": "automatic-speech-recognition-with-past",
}


def _download(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file))


def minilm(file: str = "onnx/model.onnx") -> Path:
    return _download("Xenova/all-MiniLM-L6-v2", file)


def piper() -> Path:
    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return _download("rhasspy/piper-voices", file)


def token_ids(tokenizer_file: Path, text: str) -> list[int]:
    """Without padding. `optimum-cli` may hold tokenizers below 1.0, so both interfaces are used."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    if hasattr(tokenizer, "compile"):
        return list(tokenizer.compile().encode(text, padding=None).ids)
    tokenizer.no_padding()
    return list(tokenizer.encode(text).ids)


def export(name: str, task: str | None = None) -> Path:
    """The folder of a model's ONNX files, by the last part of its repository's name."""
    (repository,) = (key for key in _TASKS if key.endswith(f"/{name}"))
    folder = EXPORTS / (f"{name}-{task}" if task else name)
    if not any(folder.glob("*.onnx")):
        command = ["optimum-cli", "export", "onnx", "-m", repository]
        subprocess.run([*command, "--task", task or _TASKS[repository], folder], check=True)
    return folder


def genai(precision: str) -> Path:
    """The folder of SmolLM2-135M-Instruct as ONNX Runtime GenAI's builder writes it."""
    if not (folder := EXPORTS / f"SmolLM2-genai-{precision}").exists():
        names = ("config", "generation_config", "tokenizer", "tokenizer_config")
        files = ("model.safetensors", *(f"{name}.json" for name in names))
        (source,) = {_download("HuggingFaceTB/SmolLM2-135M-Instruct", x).parent for x in files}
        options = ["-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"]
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        subprocess.run([*builder, "-i", source, "-o", folder, *options], check=True)
    return folder
