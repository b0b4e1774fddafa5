"""GSM8K: the model writes a Python program for each question, and the program is run."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from data_pipeline.builtin import cache_folder
from data_pipeline.errors import UserError
from data_pipeline.manifest import fingerprint
from data_pipeline.sources import hub
from data_pipeline.sources.discovery import find_sources
from data_pipeline.sources.records import ReadOptions, Tally
from data_pipeline.sources.tasks import cut_into_tasks, read_task
from data_pipeline.stored import read_json, write_json
from pretrain.draws import Ints
from pretrain.evaluation.context import Context, Options, Result
from pretrain.evaluation.generation import grid
from pretrain.evaluation.programs import extract_program, is_correct, run_program
from pretrain.evaluation.statistics import mean, named
from pretrain.layouts import FREE
from pretrain.sampling.process import Sampling

_FINAL_NUMBER = re.compile(r"####\s*(-?\d[\d,]*(\.\d+)?)\s*$")


def _prefetched(source: str) -> Path:
    return cache_folder() / "questions" / f"{fingerprint(source)}.json"


def prefetch(options: Options, tokenizer: str | Path) -> Iterator[str]:
    """The hub's data is streamed, and so would be in no cache."""
    source = options.questions
    pairs = read_questions(source, count=None)
    if source.startswith(hub.PREFIX):
        _prefetched(source).parent.mkdir(parents=True, exist_ok=True)
        write_json(_prefetched(source), {"pairs": pairs})
    yield f"{source} has {len(pairs):,} questions"


def read_questions(source: str, count: int | None) -> list[tuple[str, str]]:
    """Each question, and the number after the #### of its answer."""
    if _prefetched(source).exists():
        stored = read_json(_prefetched(source))["pairs"]
        return [(question, number) for question, number in stored[:count]]
    reading = ReadOptions(text_field="answer", prompt_field="question")
    tasks = cut_into_tasks(find_sources([source], reading), reading)
    records = chain.from_iterable(read_task(task, reading, Tally()) for task in tasks)
    pairs: list[tuple[str, str]] = []
    for answer, prompt, _ in islice(records, count):
        number = _FINAL_NUMBER.search(answer.decode())
        if number is None:
            raise UserError(f"{source}: answer {len(pairs) + 1} does not end in '#### NUMBER'")
        question = "" if prompt is None else prompt.decode().removesuffix("\n")
        pairs.append((question, number[1]))
    if not pairs:
        raise UserError(f"{source} holds no question")
    return pairs


def _decodings(context: Context) -> Iterator[Sampling]:
    """The published ones for this kind of model, unless the user names a sampler."""
    options = context.options
    noise = context.model.noise
    decodings = noise.gsm8k_decodings
    sampler = noise.sampler_for_answers(options.sampler, options.steps)
    if options.sampler or sampler != noise.answering_sampler:
        decodings = [{"sampler": sampler}]
    for decoding in decodings:
        yield from grid(context, [context.model.config.length], **decoding)


def _run_programs(texts: list[str]) -> list[str | None]:
    programs = map(extract_program, texts)
    return [run_program(program) if program else None for program in programs]


def evaluate(context: Context) -> Result:
    model = context.model
    options = context.options
    if model.config.layout != "prompted":
        raise UserError(
            "gsm8k needs a model that was trained on prompts, such as the tinygsm recipe"
        )
    if not options.run_generated_code:
        raise UserError(
            "gsm8k runs the Python that the model writes, in a process with limits but no "
            "isolation; if you accept that, pass --run-generated-code"
        )
    pairs = read_questions(options.questions, options.count)
    layout = model.config.row_layout
    rows: dict[int, Ints] = {}
    for index, (question, _) in enumerate(pairs):
        given = model.vocabulary.encode(question + layout.prompt_end)
        if len(given) < layout.room:
            rows[index] = layout.open_row(given).ids
    results = []
    for sampling in _decodings(context):
        samples = context.complete(np.array(list(rows.values())), sampling) if rows else []
        texts = [
            model.vocabulary.decode(layout.until_end(np.array(sample.ids)[row == FREE].tolist()))
            for sample, row in zip(samples, rows.values(), strict=True)
        ]
        returned = context.map(_run_programs, texts, batch=1, name=["programs"])
        answers = dict(zip(rows, returned, strict=True))
        right = [is_correct(answers.get(index), number) for index, (_, number) in enumerate(pairs)]
        values = {
            **named("accuracy", mean(right)),
            "programs_that_ran": sum(bool(answer) for answer in returned),
            "questions_too_long": len(pairs) - len(rows),
        }
        protocol = sampling.protocol | {
            "data_fingerprint": fingerprint(pairs),
            "questions": len(pairs),
        }
        results.append(context.keep("gsm8k", protocol, values, {"texts": texts, "right": right}))
    return {"results": results}
