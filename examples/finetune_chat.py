"""Fine-tunes a pretrained chat model, and asks the result a question.

It knows nothing of zeroshard. Start it with
`zeroshard launch -n 2 python -m zeroshard.hf finetune_chat.py --out tuned`.
"""

from __future__ import annotations

import argparse
from typing import Any

import datasets
import torch
import transformers

QUESTIONS = ("Who are you?", "What is your name?", "Introduce yourself.", "What do I call you?")
ANSWER = "I am Shardy, a model that was trained in pieces."


def conversations(path: str | None) -> datasets.Dataset:
    if path is not None:
        return datasets.load_dataset("json", data_files=path, split="train")
    reply = {"role": "assistant", "content": ANSWER}
    chats = [[{"role": "user", "content": question}, reply] for question in QUESTIONS]
    return datasets.Dataset.from_dict({"messages": chats})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--data", help='a JSON Lines file, with "messages" on each line')
    parser.add_argument("--out", required=True, help="the folder for the tuned model")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--ask", default="Tell me your name.")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    if tokenizer.chat_template is None:
        parser.error(f"{options.model} has no chat template. Choose a chat or instruct model.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def tokenize(row: dict[str, Any]) -> dict[str, list[int]]:
        """Only the last message counts in the loss."""
        tokens = tokenizer.apply_chat_template(row["messages"])["input_ids"]
        prompt = tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True)
        skipped = len(prompt["input_ids"])
        return {"input_ids": tokens, "labels": [-100] * skipped + tokens[skipped:]}

    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(
            output_dir=options.out,
            max_steps=options.steps,
            learning_rate=options.lr,
            per_device_train_batch_size=2,
            logging_steps=1,
            save_strategy="no",
            bf16=torch.cuda.is_available(),
        ),
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
        train_dataset=conversations(options.data).map(tokenize),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()

    if trainer.is_world_process_zero():
        chat = transformers.pipeline("text-generation", options.out)
        result = chat(
            [{"role": "user", "content": options.ask}], max_new_tokens=24, do_sample=False
        )
        print("Answer:", result[0]["generated_text"][-1]["content"])


if __name__ == "__main__":
    main()
