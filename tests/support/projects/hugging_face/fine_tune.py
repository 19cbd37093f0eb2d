"""Fine-tunes a model with Hugging Face's Trainer, as a user would. It knows nothing of isosweep."""

import argparse
import os
import random
import time
from pathlib import Path

import transformers
from transformers.trainer_utils import get_last_checkpoint

WORDS = ["the", "a", "cat", "dog", "bird", "man", "sees", "likes", "finds", "red", "small", "old", "house", "near"]


def sentences(count, seed):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=generator.randint(3, 10))) for _ in range(count)]


def language_modelling(name, tokenizer):
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return model, tokenizer, transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)


def token_classification(name, tokenizer):
    def encode(text):
        tokens = tokenizer(text.split(), is_split_into_words=True)
        return {**tokens, "labels": [-100 if at is None else len(text.split()[at]) % 3 for at in tokens.word_ids()]}

    model = transformers.AutoModelForTokenClassification.from_pretrained(name, num_labels=3)
    return model, encode, transformers.DataCollatorForTokenClassification(tokenizer)


def reversal_with_lora(name, tokenizer):
    import peft

    def encode(text):
        return tokenizer(text, text_target=" ".join(reversed(text.split()[:6])))

    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=4, lora_dropout=0.1)
    model = peft.get_peft_model(transformers.AutoModelForSeq2SeqLM.from_pretrained(name), config)
    return model, encode, transformers.DataCollatorForSeq2Seq(tokenizer)


class Hold(transformers.TrainerCallback):
    """Lets a test keep the run at its third update."""

    def on_step_end(self, args, state, control, **_):
        while state.global_step == 3 and Path(os.environ.get("HOLD", "")).is_file():
            time.sleep(0.1)


def build(task, name, lr=0.0, batch=4, output_dir="out"):
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model, encode, collator = globals()[task](name, tokenizer)
    prefix = "Seq2Seq" if model.config.is_encoder_decoder else ""
    arguments = getattr(transformers, f"{prefix}TrainingArguments")(
        output_dir,
        learning_rate=lr,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=4,
        max_steps=4,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    return getattr(transformers, f"{prefix}Trainer")(
        model,
        arguments,
        collator,
        train_dataset=[encode(text) for text in sentences(11 * batch, seed=1)],
        eval_dataset=[encode(text) for text in sentences(16, seed=2)],
        processing_class=tokenizer,
        callbacks=[Hold()],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--task")
    parser.add_argument("--name")
    parser.add_argument("--lr", type=float)
    parser.add_argument("--batch", type=int)
    trainer = build(**vars(parser.parse_args()))
    trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))
