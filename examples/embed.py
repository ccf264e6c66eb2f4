"""Embeds texts with sentence-transformers: python embed.py FUSED_FOLDER TEXT..."""

import sys

from sentence_transformers import SentenceTransformer

import fusion_pass

folder, *texts = sys.argv[1:]
options = {"session_options": fusion_pass.ort_options(), "provider": "CPUExecutionProvider"}
model = SentenceTransformer(folder, backend="onnx", device="cpu", model_kwargs=options)
embeddings = model.encode(texts)
print(model.similarity(embeddings, embeddings))
