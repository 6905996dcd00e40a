"""Images that may be something else tomorrow."""

import re
import tomllib
from collections.abc import Iterator, Mapping

import yaml

from trialyard.domain.evaluations.checks import Level, Remark, Rule
from trialyard.domain.values import shorten
from trialyard.formats.archives.tree import Folder
from trialyard.formats.dockerfile import instructions
from trialyard.formats.harbor.task_text import COMPOSE_FILE, DOCKERFILE, lookup, read_text
from trialyard.formats.plain_yaml import load_yaml
from trialyard.system.capped_child import parsing

_VARIABLE = re.compile(r"\$(?:\{(\w+)(?::?-([^}]*))?\}|(\w+))")
_Use = tuple[int | None, str]


def unpinned_images(task: Folder) -> Iterator[Remark]:
    uses = {path: _in_settings(path, read_text(task, path)) for path in ("task.toml", "task.md")}
    uses[COMPOSE_FILE] = _in_compose(read_text(task, COMPOSE_FILE))
    uses |= {path: _in_dockerfile(read_text(task, path)) for path in _dockerfiles(task)}
    for file, found in uses.items():
        for line, image in found:
            # What a variable will hold cannot be told from here.
            if not image or "$" in image or "@" in image:
                continue
            tag, name = image.rpartition("/")[2].partition(":")[2], shorten(image, 200)
            if tag in ("", "latest"):
                level, message = Level.WARNING, f"{name} changes with every release; give a version or a digest"
            else:
                level, message = Level.NOTE, f"{name} has a tag, which can move, and no digest"
            yield Remark(level=level, rule=Rule.UNPINNED_IMAGE, file=file, line=line, message=message)


def _dockerfiles(task: Folder) -> list[str]:
    """Those that may be built. Without Compose, one deeper in environment/ is only the agent's material."""
    built = rf"{DOCKERFILE}|(steps/[^/]+/)?(tests|verifier)/Dockerfile"
    if lookup(task, COMPOSE_FILE):
        built += r"|environment/(.*/)?(Dockerfile(\.(?!dockerignore)[^/]+)?|[^/]+\.Dockerfile)"
    return [path for parts, _ in task.walk() if re.fullmatch(built, path := "/".join(parts))]


def _in_dockerfile(text: str) -> Iterator[_Use]:
    defaults: dict[str, str] = {}
    stages: set[str] | None = None
    for instruction in instructions(text):
        words = [word for word in instruction.arguments.split() if not word.startswith("--")]
        if instruction.keyword == "ARG" and stages is None:
            pairs = (word.partition("=") for word in words if "=" in word)
            defaults |= {name: shorten(_fill(value.strip("\"'"), defaults), 1000) for name, _, value in pairs}
        elif instruction.keyword == "FROM" and words:
            stages = stages or {"scratch"}
            image = _fill(words[0].strip("\"'"), defaults)
            if image.lower() not in stages:
                yield instruction.line, image
            stages.update(name.lower() for name in words[2:3])


def _fill(text: str, values: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda match: values.get(match[1] or match[3]) or match[2] or match[0], text)


def _in_compose(text: str) -> Iterator[_Use]:
    """From the parser's nodes, which have lines, and in which an alias is not expanded."""
    try:
        with parsing(COMPOSE_FILE):
            document = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError):
        return
    for service in _entries(_entries(document).get("services")).values():
        keys = _entries(service)
        # With `build`, `image` only names the result.
        if isinstance(image := keys.get("image"), yaml.ScalarNode) and "build" not in keys:
            yield image.start_mark.line + 1, _fill(image.value, {})


def _entries(node: yaml.Node | None) -> dict[str, yaml.Node]:
    """With what `<<` merges in, however deep, each mapping read once."""
    entries: dict[str, yaml.Node] = {}
    pending, seen = [node], set()
    while pending:
        if id(each := pending.pop(0)) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, yaml.MappingNode):
            own = {key.value: value for key, value in each.value if isinstance(key, yaml.ScalarNode)}
            merged = own.pop("<<", None)
            pending += merged.value if isinstance(merged, yaml.SequenceNode) else [merged]
            entries = own | entries
    return entries


def _in_settings(path: str, text: str) -> Iterator[_Use]:
    if path == "task.md":
        text = match[1] if (match := re.match(r"(---.*?)\n---", text, re.DOTALL)) else ""
    if "docker_image" not in text:
        return
    try:
        with parsing(path):
            images = sorted(set(_docker_images(load_yaml(text) if path == "task.md" else tomllib.loads(text))))
    except (ValueError, RecursionError):
        return
    for image in images:
        setting = re.compile(rf"^[^#\n]*docker_image\W+{re.escape(image)}(?![\w:@./-])", re.MULTILINE)
        yield text.count("\n", 0, found.start()) + 1 if (found := setting.search(text)) else None, image


def _docker_images(value: object) -> Iterator[str]:
    """Of the environment, of a separate verifier, and of each step's."""
    if isinstance(value, list):
        for item in value:
            yield from _docker_images(item)
    elif isinstance(value, dict):
        if isinstance(image := value.get("docker_image"), str):
            yield image
        yield from _docker_images(
            [value[key] for key in ("environment", "sandbox", "verifier", "steps") if key in value]
        )
