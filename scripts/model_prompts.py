"""Has a chat model write prompts, to train a draft head on where there is no traffic to take them from.

The model is given the start of a user's turn, and samples the rest (the method of Magpie, Xu et al. 2024).

    python scripts/model_prompts.py HuggingFaceTB/SmolLM2-135M-Instruct 5000 > general.jsonl
"""

import argparse
import json

from transformers import AutoTokenizer

from fusegraph import LLM, Sampling

PLACEHOLDER = "\N{OBJECT REPLACEMENT CHARACTER}"
MOST_TOKENS = 64  # a longer prompt is dropped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("tries", type=int, help="how many prompts to sample; the long and the repeated are dropped")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": PLACEHOLDER}], tokenize=False)
    opening = tokenizer.encode(str(chat).partition(PLACEHOLDER)[0], add_special_tokens=False)
    seeded = [Sampling(max_tokens=MOST_TOKENS, temperature=0.9, seed=seed) for seed in range(options.tries)]
    with LLM(options.model, limits={"maxBatchSize": 128}) as llm:
        written = llm.generate([opening] * options.tries, seeded)
    for text in dict.fromkeys(each.text.strip() for each in written if each.finish_reason == "stop"):
        if text:
            print(json.dumps({"prompt": text}))


if __name__ == "__main__":
    main()
