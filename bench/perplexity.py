"""A real model's perplexity in 16 bits and in each format, quantized while loading. It needs transformers."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

sys.path.append(str(Path(__file__).resolve().parent.parent / "python"))  # the checkout, where none is installed

import fp8moe
import records
from fp8moe.formats.table import FORMATS


@torch.inference_mode()
def log_probabilities(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """[T - 1, vocabulary]: what the model expects after each token but the last."""
    logits: torch.Tensor = model(tokens[None].to(model.device), use_cache=False).logits
    return logits[0, :-1].float().log_softmax(-1).cpu()


def perplexity(predicted: torch.Tensor, tokens: torch.Tensor) -> float:
    return float(torch.nn.functional.nll_loss(predicted, tokens[1:]).exp())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_suffix(".txt"), help="read as one sequence")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    records.add_option(parser)
    arguments = parser.parse_args()
    record = records.start("transformers", needs_gpu=torch.device(arguments.device).type == "cuda")

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(arguments.text.read_text(encoding="utf-8-sig"))["input_ids"])
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    original = log_probabilities(model.to(arguments.device), tokens)
    baseline = perplexity(original, tokens)
    record |= {"model": arguments.model, "text": arguments.text.name, "tokens": len(tokens)}
    record |= {"bf16_perplexity": baseline, "points": []}
    print(f"{arguments.model} on {arguments.device}, {len(tokens)} tokens. KL is the mean divergence from bf16.\n")
    print("| Weights | weight_only | Perplexity | Change | KL |\n|---|---|--:|--:|--:|")
    print(f"| bf16 | | {baseline:.3f} | | |", flush=True)
    for format in arguments.formats:
        for weight_only in (True, False):
            del model
            model = fp8moe.load_model(
                arguments.model, quantize=format, device=arguments.device, weight_only=weight_only
            )
            predicted = log_probabilities(model, tokens)
            value = perplexity(predicted, tokens)
            divergence = torch.nn.functional.kl_div(predicted, original, reduction="batchmean", log_target=True)
            print(
                f"| {format} | {weight_only} | {value:.3f} | {value / baseline - 1:+.1%} | {divergence:.4f} |",
                flush=True,
            )
            point = {"format": format, "weight_only": weight_only, "perplexity": value, "kl": float(divergence)}
            record["points"].append(point)
            records.write(arguments.json, record)


if __name__ == "__main__":
    main()
