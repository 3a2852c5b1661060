"""A slow set-up: it tokenizes Python's standard library and loads distilgpt2. Only a head is trained."""

import itertools
import os
import sysconfig
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer
from transformers.utils import logging

MODEL = "distilbert/distilgpt2"
CHARACTERS = 15_000_000
CONTEXT, CLASSES = 32, 1024

tokens = body = None


def texts():
    paths, left = [], CHARACTERS
    for folder, below, names in os.walk(sysconfig.get_path("stdlib")):
        below[:] = sorted(set(below) - {"site-packages"})
        paths += [Path(folder, name) for name in sorted(names) if name.endswith(".py")]
    for path in itertools.cycle(paths):  # a Python without its tests has too little
        yield (text := path.read_text(errors="replace")[:left])
        if not (left := left - len(text)):
            return


def network():
    global tokens, body
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.cat([torch.tensor(tokenizer(text).input_ids, dtype=torch.long) for text in texts()])
    body = AutoModel.from_pretrained(MODEL).eval().requires_grad_(False)
    width = body.config.n_embd
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, CLASSES))


def loss_of(model, device="cpu"):
    """The head tells the next token, if that is one of the commonest."""
    at = int(torch.randint(len(tokens) - CONTEXT, ()))
    window = tokens[at : at + CONTEXT + 1]
    features = body(window[None, :-1], use_cache=False).last_hidden_state[0]
    return nn.functional.cross_entropy(model(features), window[1:].clamp(max=CLASSES - 1))
