"""Makes the stages of a run or a sweep, and opens what they share only once."""

import functools
from collections.abc import Iterator
from pathlib import Path

from kdjax import storage
from kdjax.backends import allocator
from kdjax.config.schema import LANGUAGE, Config, DataConfig
from kdjax.data import sources
from kdjax.data.dataset import Dataset
from kdjax.data.splitting import Splitter
from kdjax.data.tables.labels import NoLabels
from kdjax.data.text import corpus
from kdjax.formats.pretrained import get_student_output_names
from kdjax.formats.stated import language_tokenizer
from kdjax.reporting.tables import print_data
from kdjax.runs import version1, version2
from kdjax.runs.given import Given
from kdjax.runs.stage import Stage, Starts
from kdjax.runs.teacher_setup import TeacherSetup
from kdjax.runs.unlabelled import scored_by_teacher
from kdjax.runs.workdir import Workdir
from kdjax.tasks import find_task
from kdjax.teachers.opening import as_the_teacher_names_them, may_run_in_torch, with_needed_training
from kdjax.training.rehearsal import check_token_features

_SPLITTERS: dict[int, type[Splitter]] = {1: version1.Version1Splitter, 2: version2.Version2Splitter}


class Planner:
    def __init__(self, config: Config, given: Given | None = None) -> None:
        if may_run_in_torch(config.teacher):
            allocator.leave_room_on_gpus()
        self.given = given or Given()
        self.folder = Workdir(storage.path(config.workdir))
        self.version = self.folder.run_version
        is_old = self.version == 1
        self.config = version1.upgrade(config) if is_old else config
        read = (
            version1.read_source
            if is_old
            else functools.partial(sources.read_source, given=self.given.arrays)
        )
        self._read = functools.cache(functools.partial(read, kind=find_task(config.task)))
        self._tokenizer = None
        if config.task == LANGUAGE:
            self._tokenizer = language_tokenizer(str(config.teacher.weights), self.version)
            self._read = functools.cache(
                functools.partial(
                    corpus.read_corpus,
                    tokenizer=self._tokenizer,
                    given=self.given.arrays,
                    date=self.folder.start_date,
                )
            )
        self._datasets: dict[DataConfig, Dataset] = {}
        self._starts: dict[tuple[str, tuple[str, ...] | None, DataConfig], Starts] = {}
        self._stages: list[Stage] = []
        self.setups: dict[tuple[str, str, DataConfig], TeacherSetup] = {}

    def dataset(self, config: DataConfig) -> Dataset:
        if config not in self._datasets:
            versioned = config.with_run_version(self.version)
            whole = versioned.model_copy(update={"validation": 0, "labelled": None, "limit": None})
            try:
                contents = self._read(whole)
            except NoLabels:
                if not (named := as_the_teacher_names_them(whole, self.config.teacher)):
                    raise
                contents = self._read(named)
            data = sources.divide(contents, versioned, _SPLITTERS.get(self.version, Splitter))
            data = corpus.in_rows(data, self._tokenizer) if self._tokenizer else data
            if not data.test.labelled.any():
                data = scored_by_teacher(data, self.config, self.given)
            data.task.metric_key(self.config.metric)
            self._datasets[config] = data
            if len(self._datasets) == 1:
                print_data(config.source, data)
        return self._datasets[config]

    def setup(self, config: Config, folder: Path) -> TeacherSetup:
        """`folder` is for a teacher that no earlier config had."""
        teacher = with_needed_training(config.teacher, self.version)
        config = config.model_copy(update={"teacher": teacher})
        loss = config.loss.without_teacher().model_dump_json() * (
            config.teacher.needs_training or config.teacher.fits_head
        )
        key = config.teacher.model_dump_json(), loss, config.data
        if key not in self.setups:
            own = config.model_copy(update={"workdir": str(folder)})
            self.setups[key] = TeacherSetup(own, self.dataset(config.data), self.given)
        return self.setups[key]

    def stage(self, role: str, config: Config, setup: TeacherSetup) -> Stage:
        config = _with_origin(config)
        data = self.dataset(config.data)
        output_names = get_student_output_names(config)
        key = config.student.model_dump_json(), output_names, config.data
        if key not in self._starts:
            self._starts[key] = Starts(config.student, data, self.given.student, output_names)
        offered, taught = setup.teacher.feature_shapes, setup.taught
        stage = Stage(role, config, data, self._starts[key], config.train, offered, taught)
        check_token_features(stage.recipe, setup.teacher)
        self._stages.append(stage)
        return stage

    def member(self, config: Config, setup: TeacherSetup, seed: int, folder: Path) -> Stage:
        """A run in a folder of its own, whose config alone gives the same student."""
        own = {"seed": seed, "workdir": str(folder), "teacher": setup.as_trained}
        return self.stage(
            "student", _with_origin(config).model_copy(update=own | {"baseline": False}), setup
        )

    @property
    def stages(self) -> Iterator[Stage]:
        yield from self._stages
        yield from (one.stage for one in self.setups.values() if one.stage)


def _with_origin(config: Config) -> Config:
    """A student that is cut from the teacher names those weights, as a member's may differ."""
    if not (cut := config.student.from_teacher) or cut.weights:
        return config
    cut = cut.model_copy(update={"weights": config.teacher.weights})
    return config.model_copy(
        update={"student": config.student.model_copy(update={"from_teacher": cut})}
    )
