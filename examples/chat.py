"""Chat with a small language model. Each line that you type is the next turn.

python -m examples.chat
"""

import sys

import transformers

import itc_mlir as itc

if __name__ == "__main__":
    chat = transformers.pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct")
    chat.model = itc.accelerate(chat.model, quantize="w8a8-dynamic")
    streamer = transformers.TextStreamer(chat.tokenizer, skip_prompt=True, skip_special_tokens=True)
    turns = []
    for line in sys.stdin:
        turns.append({"role": "user", "content": line.strip()})
        (answer,) = chat(turns, max_new_tokens=200, do_sample=False, streamer=streamer)
        turns = answer["generated_text"]
