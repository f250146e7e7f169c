"""The flags, model and data of the two fine-tuning examples."""

import argparse

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from corpus import read_text


def load(description: str) -> tuple[argparse.Namespace, nn.Module, list[dict[str, Tensor]]]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--output", default="outputs/finetune", help="the folder for checkpoints")
    args = parser.parse_args()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(read_text(), verbose=False)["input_ids"])
    windows = [{"input_ids": window, "labels": window} for window in tokens.unfold(0, 64, 64)]
    return args, AutoModelForCausalLM.from_pretrained(args.model), windows
