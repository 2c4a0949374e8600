"""python -m benchmarks.plain_script FOLDER: the shortest way to an answer with transformers alone."""

import sys


def answer(folder: str) -> str:
    from transformers import AutoModelForCausalLM, AutoTokenizer  # here, so that a BentoML supervisor is spared it

    tokenizer = AutoTokenizer.from_pretrained(folder)
    turns = [{"role": "user", "content": "Warm up."}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, min_new_tokens=16, max_new_tokens=16)
    return repr(tokenizer.decode(ids[0]))


if __name__ == "__main__":
    print(answer(sys.argv[1]), flush=True)
