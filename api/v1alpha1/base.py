"""Constraints stated once, and enforced both by the API server and by the offline commands."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import re2
from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, GetJsonSchemaHandler, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import CoreSchema, PydanticCustomError, core_schema

from api import Json


def compile_re2(pattern: str) -> Any:
    """Raises re2.error for a pattern that KMM would refuse."""
    options = re2.Options()
    options.log_errors = False
    return re2.compile(pattern, options)


@dataclass(frozen=True)
class Rule:
    """A rule across fields: its CEL, and the same test in Python."""

    field: str
    message: str
    cel: str
    holds: Callable[[Any], object]


@dataclass(frozen=True)
class Text:
    """A string's limits: its length, and (RE2 pattern, message) pairs that must all match."""

    max_length: int
    checks: tuple[tuple[str, str], ...] = ()
    # CEL gives the message and a schema pattern does not, but lists inside lists would exceed CEL's cost budget.
    cel: bool = True

    def __get_pydantic_core_schema__(self, source: type, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(
            self._check, core_schema.str_schema(max_length=self.max_length, strict=True)
        )

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> Json:
        result: Json = {"type": "string", "maxLength": self.max_length}
        if self.checks and self.cel:
            result["x-kubernetes-validations"] = [
                {"rule": f"self.matches(r'{pattern}')", "message": message} for pattern, message in self.checks
            ]
        elif self.checks:
            ((result["pattern"], _),) = self.checks
        return result

    def _check(self, value: str) -> str:
        for pattern, message in self.checks:
            if not re2.search(pattern, value):
                raise PydanticCustomError("text", "{why}", {"why": f"{value!r} {message}"})
        return value


def _add_rules(schema: Json, model: type["Model"]) -> None:
    if model.rules:
        schema["x-kubernetes-validations"] = [
            {"rule": rule.cel, "message": rule.message, "fieldPath": f".{rule.field}"} for rule in model.rules
        ]


class Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        extra="forbid",
        frozen=True,
        strict=True,
        use_attribute_docstrings=True,
        json_schema_extra=_add_rules,
    )
    rules: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_as_the_api_server_does(cls, data: object) -> object:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for rule in self.rules:
            if not rule.holds(self):
                raise PydanticCustomError("rule", "{why}", {"why": rule.message, "field": rule.field})
        return self

    def dump(self) -> Json:
        """Leaves out defaults, so that a field added in a later release changes no hash."""
        return self.model_dump(by_alias=True, exclude_defaults=True)


def not_defaulted_by_the_server(schema: Json) -> None:
    """The API server would add a default to every stored policy, which an earlier release then could not read."""
    del schema["default"]


def is_set(field: str) -> str:
    """CEL for an optional string, list or map that is present and not empty."""
    return f"(has({field}) && size({field}) > 0)"


def distinct(values: list[Any]) -> bool:
    return len(set(values)) == len(values)
