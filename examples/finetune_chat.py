"""Fine-tune a small chat model with TRL's SFTTrainer and LoRA, save it, and load it with plain transformers.

    torchrun --standalone --nproc-per-node 2 examples/finetune_chat.py

It needs the extra `trl`. The model learns to answer in the words of Python's own help.
"""

import argparse
from pydoc_data.topics import topics

import datasets
import peft
import torch
import transformers
import trl

import shardplan


def conversations() -> datasets.Dataset:
    rows = []
    for topic, text in topics.items():
        paragraphs = [" ".join(each.split()) for each in text.split("\n\n")]
        if answer := next((each for each in paragraphs if 10 < len(each.split()) < 60 and each.endswith(".")), None):
            question = {"role": "user", "content": f"What does Python's help say on {topic}?"}
            rows.append({"prompt": [question], "completion": [{"role": "assistant", "content": answer}]})
    return datasets.Dataset.from_list(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="chat-model", help="a folder")
    options = parser.parse_args()
    data, has_gpu = conversations(), torch.cuda.is_available()
    config = trl.SFTConfig(
        options.output,
        per_device_train_batch_size=4,  # For all ranks together.
        max_steps=options.steps,
        learning_rate=1e-3,
        logging_steps=5,
        pad_to_multiple_of=32,
        activation_checkpointing=False,  # The plan recomputes if the memory needs that.
        bf16=has_gpu,
        use_cpu=not has_gpu,
    )
    lora = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")

    trainer = shardplan.trainer(trl.SFTTrainer)(options.model, config, train_dataset=data, peft_config=lora)
    trainer.train()
    plan = shardplan.plan_of(trainer.model)
    trainer.model.merge_and_unload().save_pretrained(options.output)  # On every rank.

    if trainer.is_world_process_zero():
        trainer.processing_class.save_pretrained(options.output)
        chat = transformers.pipeline("text-generation", options.output, device="cpu")
        *_, question, answer = chat(data[0]["prompt"], max_new_tokens=40, do_sample=False)[0]["generated_text"]
        print(f"{plan}\n\nQuestion: {question['content']}\nAnswer: {answer['content']!r}")


if __name__ == "__main__":
    main()
