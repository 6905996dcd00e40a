"""YAML read as Compose reads it, so that no key means one thing here and another there."""

from typing import Any

import yaml
from yaml.composer import Composer

_MERGE = "tag:yaml.org,2002:merge"


class _Loader(Composer, yaml.CSafeLoader):
    """libyaml's parser takes tabs where Compose does. Its composer is left out, because deep nesting crashes it."""

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        Composer.__init__(self)

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        if not self.check_event(yaml.AliasEvent):
            # An anchor may be defined again.
            self.anchors.pop(getattr(self.peek_event(), "anchor", ""), None)
        return super().compose_node(parent, index)


def read_documents(text: str) -> list[Any]:
    """Every scalar but null is text: as keys, `on` and `yes` would otherwise be one. Raises YAMLError."""
    loader, documents = _Loader(text), []

    def plain(node: yaml.Node) -> Any:
        if node.tag.endswith(":binary"):
            raise yaml.MarkedYAMLError(problem="!!binary is not supported", problem_mark=node.start_mark)
        if isinstance(node, yaml.MappingNode):
            own = {str(plain(key) or key.value): plain(value) for key, value in node.value if key.tag != _MERGE}
            return merged([value for key, value in node.value if key.tag == _MERGE]) | own
        if isinstance(node, yaml.SequenceNode):
            return [plain(item) for item in node.value]
        return None if node.tag.endswith(":null") else node.value

    def merged(nodes: list[yaml.Node]) -> dict[str, Any]:
        """Like Compose, and unlike PyYAML, it follows each alias anew. What would stall Compose then meets the cap."""
        table: dict[str, Any] = {}
        for node in nodes:
            for source in reversed(node.value) if isinstance(node, yaml.SequenceNode) else [node]:
                if not isinstance(source, yaml.MappingNode):
                    raise yaml.MarkedYAMLError(problem="<< needs a table", problem_mark=source.start_mark)
                table |= plain(source)
        return table

    while loader.check_node():
        node = loader.get_node()
        assert node is not None
        documents.append(plain(node))
    return [document for document in documents if document is not None]
