"""Continues a text with optimum: python generate_optimum.py FUSED_FOLDER TEXT"""

import sys

from optimum.onnxruntime import ORTModelForCausalLM
from transformers import AutoTokenizer

import fusion_pass

folder, prompt = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(folder)
model = ORTModelForCausalLM.from_pretrained(folder, session_options=fusion_pass.ort_options())
tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=32)
print(tokenizer.decode(tokens[0]))
