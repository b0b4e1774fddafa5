"""GSM8K: the model writes a Python program for each question, and the program is run."""

import re
from dataclasses import asdict
from itertools import islice

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.manifest import fingerprint
from data_pipeline.sources.discovery import find_sources
from data_pipeline.sources.records import ReadOptions, Tally
from data_pipeline.sources.tasks import cut_into_tasks, read_task
from pretrain.draws import Ints
from pretrain.evaluation.context import Context, Result
from pretrain.evaluation.programs import extract_program, is_correct, run_program
from pretrain.evaluation.statistics import mean, named
from pretrain.sampling.process import Sampling
from pretrain.sampling.prompts import FREE, row_for, text_of

POSITIONS_A_STEP = (2, 3)


def read_questions(source: str, count: int | None) -> list[tuple[str, str]]:
    """Each question, and the number after the #### of its answer."""
    reading, pairs = (
        ReadOptions(text_field="answer", prompt_field="question"),
        list[tuple[str, str]](),
    )
    tasks = cut_into_tasks(find_sources([source], reading), reading)
    for answer, question in islice(
        (r for task in tasks for r in read_task(task, reading, Tally())), count
    ):
        if not (number := re.search(r"####\s*(-?\d[\d,]*(\.\d+)?)\s*$", answer.decode())):
            raise UserError(f"{source}: answer {len(pairs) + 1} does not end in '#### NUMBER'")
        pairs.append(((question or b"").decode().removesuffix("\n"), number[1]))
    if not pairs:
        raise UserError(f"{source} holds no question")
    return pairs


def _decodings(context: Context) -> list[Sampling]:
    choices: dict[str, list[Result]] = {
        "masked": [{"sampler": "top-k", "top_k": k} for k in POSITIONS_A_STEP],
        "uniform": [{"sampler": "greedy"}],
        "none": [{"temperature": 0.0}],
    }
    own = [{}] if context.options.sampler else choices[context.model.config.noise]
    return [context.sampling(loops=loops, **choice) for choice in own for loops in context.loops]


def evaluate(context: Context) -> Result:
    model, options = context.model, context.options
    if model.config.layout != "prompted":
        raise UserError(
            "gsm8k needs a model that was trained on prompts, such as the tinygsm recipe"
        )
    if not options.run_generated_code:
        raise UserError(
            "gsm8k runs the Python that the model writes, in a process with limits but no "
            "isolation; if you accept that, pass --run-generated-code"
        )
    pairs, rows = read_questions(options.questions, options.count), dict[int, Ints]()
    for index, (question, _) in enumerate(pairs):
        if len(model.vocabulary.encode(question + "\n")) < model.config.length:
            rows[index] = row_for(model.vocabulary, "prompted", model.config.length, question)
    results = []
    for sampling in _decodings(context):
        samples = context.complete(np.array(list(rows.values())), sampling) if rows else []
        texts = [
            text_of(model.vocabulary, "prompted", np.array(sample.ids)[row == FREE].tolist())
            for sample, row in zip(samples, rows.values(), strict=True)
        ]
        programs = list(map(extract_program, texts))
        returned = context.map(
            lambda part: [p and run_program(p) for p in part], programs, batch=1, name=["programs"]
        )
        answers = dict(zip(rows, returned, strict=True))
        right = [is_correct(answers.get(index), number) for index, (_, number) in enumerate(pairs)]
        values = {
            **named("accuracy", mean(right)),
            "programs_that_ran": sum(bool(answer) for answer in returned),
            "questions_too_long": len(pairs) - len(rows),
        }
        protocol = asdict(sampling) | {
            "data_fingerprint": fingerprint(pairs),
            "questions": len(pairs),
        }
        results.append(context.keep("gsm8k", protocol, values, {"texts": texts, "right": right}))
    return {"results": results}
