"""A GPT on Python source code, cut into subwords by byte-pair encoding.

The text is the interpreter's standard library, which differs between Python versions: run every
contestant on the same one. The GPU size also reads the source of JAX, NumPy and SciPy.
"""

import dataclasses
import functools
import importlib.util
import io
import math
import sysconfig
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks.tasks.layers import init_norm, layer_norm
from benchmarks.tasks.task import PyTree, Task

HEAD_WIDTH = 64
HELD_OUT_EVERY = 20  # files
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "encodings", "pydoc_data", "lib2to3"}


@dataclasses.dataclass(frozen=True)
class Size:
    """A model and its race.

    Attributes:
        dtype: Of the passes. The parameters are float32.
        packages: Whose source is read besides the standard library.
        scored: The number of held-out sequences that are scored.
    """

    width: int
    layers: int
    vocabulary: int
    context: int
    dtype: str
    packages: tuple[str, ...]
    scored: int
    seconds: float


SIZES = {
    "language_model": Size(256, 2, 2048, 64, "float32", (), 192, 40),
    "language_model_gpu": Size(768, 6, 8192, 256, "bfloat16", ("jax", "numpy", "scipy"), 192, 20),
}


def init(size: Size, seed: int) -> PyTree:
    rng, width = np.random.default_rng(seed), size.width

    def matrix(*shape: int) -> Array:
        return jnp.asarray(0.02 * rng.standard_normal(shape, np.float32))

    def block() -> PyTree:
        return {
            **{name: matrix(width, width) for name in ("query", "key", "value", "out")},
            "attention_norm": init_norm(width),
            "mlp_norm": init_norm(width),
            "up": matrix(width, 4 * width),
            "down": matrix(4 * width, width),
        }

    tokens, positions = matrix(size.vocabulary, width), matrix(size.context, width)
    return {
        "embedding": {"tokens": tokens, "positions": positions},
        "blocks": [block() for _ in range(size.layers)],
        "norm": init_norm(width),
        "head": matrix(width, size.vocabulary),
    }


def forward_fn(size: Size, params: PyTree, batch: dict[str, Array]) -> Array:
    def times(x: Array, matrix: Array) -> Array:
        return x.astype(size.dtype) @ matrix.astype(size.dtype)

    def attend(block: PyTree, x: Array) -> Array:
        heads = -1, size.context, size.width // HEAD_WIDTH, HEAD_WIDTH
        query, key, value = (
            times(x, block[name]).reshape(heads).swapaxes(1, 2)
            for name in ("query", "key", "value")
        )
        logits = (query @ key.mT).astype(x.dtype) / math.sqrt(HEAD_WIDTH)
        weights = jax.nn.softmax(jnp.where(np.tri(size.context, dtype=bool), logits, -1e9))
        return times(times(weights, value).swapaxes(1, 2).reshape(x.shape), block["out"])

    x = params["embedding"]["tokens"][batch["x"]] + params["embedding"]["positions"]
    x = x.reshape(-1, size.width)
    for block in params["blocks"]:
        x += attend(block, layer_norm(block["attention_norm"], x))
        hidden = times(layer_norm(block["mlp_norm"], x), block["up"])
        x += times(jax.nn.gelu(hidden), block["down"])
    return times(layer_norm(params["norm"], x), params["head"]).astype(x.dtype)


def loss_fn(logits: Array, batch: dict[str, Array]) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"].ravel()).mean()


def _files(size: Size) -> list[Path]:
    library = Path(sysconfig.get_path("stdlib"))
    paths = [p for p in library.rglob("*.py") if not _NOT_LIBRARY & {*p.relative_to(library).parts}]
    for package in size.packages:
        paths += Path(importlib.util.find_spec(package).origin).parent.rglob("*.py")
    return sorted(paths)


def _sequences(size: Size) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return the training and the held-out sequences. The vocabulary is learned from the first."""
    # Only this task needs the package, and the other contestants' interpreters lack it.
    import sentencepiece

    texts = [path.read_text("utf-8", "replace") for path in _files(size)]
    train = [text for index, text in enumerate(texts) if index % HELD_OUT_EVERY]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for text in train for line in text.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=size.vocabulary,
        user_defined_symbols=["\n"],
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        byte_fallback=True,
        minloglevel=2,
    )
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())

    def cut(texts: list[str]) -> dict[str, Array]:
        tokens = np.concatenate([np.int32(ids) for ids in tokenizer.encode(texts)])
        rows = np.lib.stride_tricks.sliding_window_view(tokens, size.context + 1)[:: size.context]
        return {"x": jnp.asarray(rows[:, :-1]), "y": jnp.asarray(rows[:, 1:])}

    return cut(train), cut(texts[::HELD_OUT_EVERY])


def build(size: Size) -> Task:
    train, held_out = _sequences(size)
    rows = np.linspace(0, len(held_out["x"]) - 1, size.scored).astype(int)
    scored = jax.tree.map(lambda x: x[rows].reshape(-1, 16, size.context), held_out)
    forward = functools.partial(forward_fn, size)

    @jax.jit
    def mean_loss(params: PyTree, batches: PyTree) -> Array:
        return jax.lax.map(lambda batch: loss_fn(forward(params, batch), batch), batches).mean()

    return Task(
        seconds=size.seconds,
        slice_seconds=2,
        init=functools.partial(init, size),
        forward_fn=forward,
        loss_fn=loss_fn,
        loss_kind="softmax",
        scores=lambda params: {"held-out loss": float(mean_loss(params, scored))},
        data=train,
        num_examples=len(train["x"]),
    )
