"""Embeds each line of a corpus on Ray Data: python embed_corpus.py FUSED_FOLDER TEXTS OUT WORKERS

OUT gets Parquet files with the columns text and embedding. On a cluster, every node needs
fusion-pass, and must see the three paths.
"""

import sys
from pathlib import Path

import numpy as np
import ray
from sentence_transformers import SentenceTransformer

import fusion_pass


class Embedder:
    def __init__(self, folder: str) -> None:
        options = fusion_pass.ort_options()  # in the worker, as options cannot be pickled
        options.intra_op_num_threads = 1  # Ray gives each worker one core
        settings = {"session_options": options, "provider": "CPUExecutionProvider"}
        self._model = SentenceTransformer(
            folder, backend="onnx", device="cpu", model_kwargs=settings
        )

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return batch | {"embedding": self._model.encode(batch["text"].tolist())}


folder, texts, output = (str(Path(path).resolve()) for path in sys.argv[1:4])
workers = int(sys.argv[4])
lines = ray.data.read_text(texts).repartition(8 * workers).materialize()
embedded = lines.map_batches(
    Embedder,
    fn_constructor_args=[folder],
    batch_size=64,
    num_cpus=1,
    compute=ray.data.ActorPoolStrategy(size=workers),
)
embedded.write_parquet(output, ray_remote_args={"num_cpus": 0})  # the workers may hold every core
