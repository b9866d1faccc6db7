"""Continues a prompt greedily with a pretrained Llama or GPT-2 that runs on jaxkern."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

import jaxkern as jk
from examples import pretrained


def greedy(model: Any, variables: Any, prompt: Sequence[int], count: int) -> Iterator[int]:
    """For brevity there is no cache: each step reruns one padded sequence, which compiles once."""

    @jax.jit
    def next_token(variables: Any, tokens: jax.Array, last: int) -> jax.Array:
        return jk.argmax(model.apply(variables, tokens[None])[0, last])

    tokens = np.array([*prompt, *[0] * count], np.int32)
    for i in range(len(prompt), len(tokens)):
        tokens[i] = next_token(variables, tokens, i - 1)
        yield int(tokens[i])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.generate", description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument(
        "--model",
        default=pretrained.DEFAULT,
        help="a name on the Hugging Face hub, such as openai-community/gpt2, or a folder (default: %(default)s)",
    )
    parser.add_argument("--tokens", type=int, default=24, help="how many to generate, at most")
    args = parser.parse_args()
    try:
        folder = pretrained.fetch(args.model)
        model, variables = pretrained.load(folder)
        tokenizer = pretrained.load_tokenizer(folder)
        tokens = pretrained.encode(args.prompt, tokenizer, model.config["vocab_size"])
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load {args.model}: {str(error).splitlines()[0]}")
    limit = model.config.get("n_positions") or model.config["max_position_embeddings"]
    if not tokens or args.tokens < 0 or len(tokens) + args.tokens > limit:
        sys.exit(f"error: the prompt's {len(tokens)} tokens and --tokens {args.tokens} must fit 1 to {limit} positions")

    for token in greedy(model, variables, list(tokens), args.tokens):
        if token in np.ravel(model.config.get("eos_token_id")):
            break
        tokens.append(token)
    print(tokenizer.decode(tokens))


if __name__ == "__main__":
    main()
