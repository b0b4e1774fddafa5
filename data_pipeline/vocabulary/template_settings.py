"""A chat template's switches and date, written into its text so that they go wherever it goes."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from itertools import pairwise
from typing import Any

from data_pipeline.errors import UserError
from data_pipeline.vocabulary.loading import Vocabulary

# The function by which a template asks for today's date, and the day that Llama 3 falls back on.
CLOCK = "strftime_now"
USUAL_DATE = date(2024, 7, 26)
_DATE_CODES = [*"YymdeBbAaHIMSpjFDTZz", "-d", "-m"]
_STOPPED_CLOCK = re.compile(rf"\{{% macro {CLOCK}\(format\) %\}}.*\n")


def switches_of(template: str) -> set[str]:
    """Return the names that the template reads, besides those of the conversation itself."""
    from jinja2 import Environment, TemplateError

    try:
        tokens = [(kind, text) for _, kind, text in Environment().lex(template)]
    except TemplateError as error:
        raise UserError(f"the chat template is not valid Jinja ({error}); mend it") from None
    names = {
        text for (_, before), (kind, text) in pairwise(tokens) if kind == "name" and before != "."
    }
    return names - {"messages", "tools", "add_generation_prompt"}


def settings_in_force(template: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the given settings, with the usual date for a template that would print today's."""
    reads_clock = CLOCK in template and not _STOPPED_CLOCK.search(template)
    return ({CLOCK: USUAL_DATE} if reads_clock else {}) | dict(given)


def with_template_settings(vocabulary: Vocabulary, given: Mapping[str, Any]) -> Vocabulary:
    template = vocabulary.chat_template
    if template is None:
        return vocabulary
    for key in given.keys() - switches_of(template) if given else ():
        raise UserError(f"the chat template has no switch {key!r}; check --template-set")
    for key, value in settings_in_force(template, given).items():
        if key == CLOCK:
            template = _stopped_clock(value) + _STOPPED_CLOCK.sub("", template)
        else:
            assignment = f"{{% set {key} = {json.dumps(value, ensure_ascii=False, default=str)} %}}"
            template = f"{{% if {key} is not defined %}}{assignment}{{% endif %}}\n{template}"
    return replace(vocabulary, chat_template=template)


def _stopped_clock(day: object) -> str:
    if not isinstance(day, date):
        raise UserError(f"{CLOCK} takes a date, such as {USUAL_DATE}, and not {day!r}")
    filters = "".join(f" | replace('%{code}', '{day:%{code}}')" for code in _DATE_CODES)
    return f"{{% macro {CLOCK}(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n"
