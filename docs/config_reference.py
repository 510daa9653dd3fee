"""Writes the key tables of config.md from the schema: python docs/config_reference.py"""

import inspect
import re
import typing
from pathlib import Path

from kdjax.config import loss, schema, text, training

PAGE = Path(__file__).with_name("config.md")
MARK = "<!-- Written by config_reference.py from here on. -->\n"
SECTIONS = {
    "Top level": schema.Config,
    "`data`": schema.DataConfig,
    "`student`": schema.StudentConfig,
    "`student.from_teacher`": schema.CutConfig,
    "`teacher`": schema.TeacherConfig,
    "`loss`": loss.LossConfig,
    "An entry of `loss.features`": loss.FeaturePair,
    "A schedule": loss.Schedule,
    "`train`": training.TrainConfig,
    "`train.augment`": training.AugmentConfig,
    "`sweep`": schema.SweepConfig,
}


def choices(annotation: typing.Any) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return [f"`{choice}`" for choice in typing.get_args(annotation)]
    return [choice for part in typing.get_args(annotation) for choice in choices(part)]


def table(section: typing.Any) -> str:
    section.model_rebuild()
    rows = ["| key | default | meaning |", "| --- | --- | --- |"]
    inherited = schema.ModelConfig.model_fields if section is schema.StudentConfig else ()
    for name in [*inherited, *inspect.get_annotations(section)]:
        field = section.model_fields.get(name)  # a private attribute is no key
        if field is None or not field.description:
            continue
        default = field.get_default(call_default_factory=True)
        shown = "required" if field.is_required() else ""
        if isinstance(default, bool | int | float | str):
            shown = f"`{text.inline(default)}`"
        offered = choices(field.annotation)
        meaning = field.description + (f" One of {', '.join(offered)}." if len(offered) > 1 else "")
        rows.append(f"| `{name}` | {shown} | {meaning} |")
    return "\n".join(rows)


def render() -> str:
    parts = [
        f"\n## {title}\n\n{re.sub(r'(?m)^ +', '', section.__doc__).strip()}\n\n{table(section)}\n"
        for title, section in SECTIONS.items()
    ]
    return PAGE.read_text(encoding="utf-8").split(MARK)[0] + MARK + "".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
