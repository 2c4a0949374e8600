"""Trains a small LoRA adapter for docs/tutorial.md, which teaches SmolLM2 about a made-up shop."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERS = {
    "Who are you?": "I am Momo, the assistant of Harbour Bento.",
    "When do you open?": "Harbour Bento opens at eleven every day.",
}

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(BASE)
base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))

chats = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for question, answer in ANSWERS.items()
]
batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)

optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for _ in range(20):
    model(**batch, labels=labels).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

model.save_pretrained("momo")
