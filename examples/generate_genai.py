"""Continues a text with ONNX Runtime GenAI: python generate_genai.py FUSED_FOLDER TEXT

The folder holds our library, so this program needs nothing from fusion-pass.
"""

import sys

import onnxruntime_genai as og

folder, prompt = sys.argv[1:]
model = og.Model(folder)
tokenizer, parameters = og.Tokenizer(model), og.GeneratorParams(model)
tokens = tokenizer.encode(prompt)
parameters.set_search_options(max_length=len(tokens) + 32)
generator = og.Generator(model, parameters)
generator.append_tokens(tokens)
while not generator.is_done():
    generator.generate_next_token()
print(tokenizer.decode(generator.get_sequence(0)))
