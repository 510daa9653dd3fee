"""Writes api.md from the public docstrings: python docs/api_reference.py"""

import inspect
import re
from pathlib import Path

import kdjax
from kdjax import training
from kdjax.models.predictor import Predictor

PAGE = Path(__file__).with_name("api.md")
OPENING = """# API reference

<!-- Written by api_reference.py from the docstrings. -->

[Losses](losses.md) gives the rules that every loss follows, and
[the config reference](config.md) the keys of `Config`.
"""
RUNNING = "distill", "Summary", "load", "load_config", "Config", "KdjaxError"


def signature(name: str, thing: object) -> str:
    """Without types, which the text explains."""
    if inspect.isclass(thing):
        return f"{name}({', '.join(thing._fields)})" if hasattr(thing, "_fields") else name
    given = inspect.signature(thing).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in given if one.name != "self"]
    return name + re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(bare)))


def markdown(docstring: str) -> str:
    prose, mark, example = docstring.partition(">>> ")
    prose = re.sub(r"(?m)^(Args|Returns|Raises):$", r"**\1**\n", prose)
    prose = re.sub(r"(?m)^    (\w+): ", r"- `\1`: ", prose)
    prose = re.sub(r"(?m)^ {8}", "  ", re.sub(r"(?m)^ {4}(?! )", "", prose))
    return prose.strip() + f"\n\n```pycon\n{mark}{example}\n```" * bool(mark)


def entry(name: str, thing: object) -> str:
    text = markdown(inspect.getdoc(thing) or "")
    return f"\n### {name}\n\n```text\n{signature(name, thing)}\n```\n\n{text}\n"


def render() -> str:
    public = {name: getattr(kdjax, name) for name in sorted(kdjax.__all__, key=str.lower)}
    running = {f"kdjax.{name}": public.pop(name) for name in RUNNING}
    running |= {"Summary.load": kdjax.Summary.load, "Predictor": Predictor}
    loop = {f"kdjax.training.{name}": getattr(training, name) for name in training.__all__}
    loop |= {f"Recipe.{name}": getattr(training.Recipe, name) for name in ("of", "init", "step")}
    losses = {f"kdjax.{name}": thing for name, thing in public.items()}
    parts = {"Running and loading": running, "Losses": losses, "Your own loop": loop}
    return OPENING + "".join(
        f"\n## {title}\n" + "".join(entry(*one) for one in part.items())
        for title, part in parts.items()
    )


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
