"""``nkilib calibrate``: write a model's FP8 cache scales, and report how often values clip."""

import argparse
from pathlib import Path
from statistics import fmean

from nkilib._host.files import require_writable
from nkilib._host.text_files import read_text
from nkilib.cli import options
from nkilib.errors import ConfigError

_FEWEST_TOKENS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_checkpoint_options(parser)
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("kv_scales.json"),
        metavar="FILE",
        help="(default: %(default)s)",
    )
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="text like yours (default: a page of English)"
    )
    parser.add_argument(
        "--max-tokens", type=int, default=4096, metavar="N", help="to use (default: %(default)s)"
    )
    parser.add_argument(
        "--headroom",
        type=float,
        default=2.0,
        metavar="X",
        help="values clip at X times the largest one seen (default: 2)",
    )


def run(args: argparse.Namespace) -> int:
    if not _FEWEST_TOKENS <= args.max_tokens < 2**31:
        raise ConfigError(f"--max-tokens is {args.max_tokens}; use {_FEWEST_TOKENS} to {2**31 - 1}")
    if not 1e-6 <= args.headroom <= 1e6:
        raise ConfigError(f"--headroom is {args.headroom}; use 1e-6 to 1e6, such as 2")
    if args.output.is_dir() or not args.output.parent.is_dir():
        raise ConfigError(f"cannot write {args.output}; give --output a file in an existing folder")
    require_writable(args.output)
    text = read_text(args.text, "a text file") if args.text else None
    # Imported late, so that --help is quick and needs no extra.
    from nkilib.integrations.hf import calibration, loading

    loading.load_config(args.model)
    tokenizer = loading.load_tokenizer(args.model)
    text = calibration.sample_text() if text is None else text
    ids = tokenizer(text, truncation=True, max_length=args.max_tokens).input_ids
    if len(ids) < _FEWEST_TOKENS:
        raise ConfigError(f"the text has {len(ids)} tokens; give --text {_FEWEST_TOKENS} or more")
    model = loading.load_model(args.model, args.dtype)
    loading.check_vocabulary(model, ids)

    # The tokens that set the scales could not show that they are too small.
    seen, unseen = ids[: len(ids) * 3 // 4], ids[len(ids) * 3 // 4 :]
    scales = calibration.fit_scales(model, seen, args.headroom)
    shares = calibration.clipped_shares(model, unseen, scales)
    errors = calibration.attention_errors(model, unseen, scales)
    scales.save(args.output)

    print(f"Scales from {len(seen)} tokens; clipping counted on the next {len(unseen)}")
    print("layer     k_scale     v_scale  K clipped  V clipped  attention error")
    for layer, (k, v, clipped) in enumerate(zip(scales.k, scales.v, shares, strict=True)):
        print(
            f"{layer:5}  {k:10.4g}  {v:10.4g}  {clipped[0]:9.4%}  {clipped[1]:9.4%}  "
            f"{errors[layer]:15.1%}"
        )
    k_share, v_share = map(fmean, zip(*shares, strict=True))
    print(f"Wrote {args.output}. In all, {k_share:.4%} of K and {v_share:.4%} of V clip.")
    calibration.warn_of_errors(errors)
    return 0
