"""Varied JSON Schemas for constrained replies."""

import datetime
import enum
import uuid
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, HttpUrl

Schema = dict[str, Any]


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "grün"


class Address(BaseModel):
    street: str = Field(description="With the number", max_length=12)
    postcode: str = Field(pattern=r"^\d{5}(-\d{4})?$")


class Person(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str
    age: int = Field(ge=0, le=120)
    nickname: str | None = None
    homes: list[Address] = Field(min_length=1, max_length=2)


class Tree(BaseModel):
    value: float
    children: list["Tree"]


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(gt=0, lt=10)


class Dog(BaseModel):
    kind: Literal["dog"]
    good: bool = True


class Owner(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(min_length=2)


class Event(BaseModel):
    id: uuid.UUID
    day: datetime.date
    start: datetime.datetime
    length: datetime.timedelta


class Palette(BaseModel):
    main: Colour
    used: set[Colour]
    weights: dict[Colour, Annotated[float, Field(ge=0, le=1)]]


class Reading(BaseModel):
    point: tuple[int, float, bool]
    counts: dict[str, int]
    anything: Any
    step: int = Field(multiple_of=5)


class Page(BaseModel):
    link: HttpUrl
    slug: str = Field(pattern="^[a-z][a-z0-9-]*$", min_length=3, max_length=8)


MODELS: list[type[BaseModel]] = [Address, Person, Tree, Cat, Owner, Event, Palette, Reading, Page]


def record(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def string(**keywords: Any) -> Schema:
    return {"type": "string", **keywords}


def array(items: Schema, **keywords: Any) -> Schema:
    return {"type": "array", "items": items, **keywords}


INTEGER: Schema = {"type": "integer"}
NUMBER: Schema = {"type": "number"}
SCHEMAS: list[Schema] = [
    {},
    {"type": "object"},
    {"type": "null"},
    {"type": ["boolean", "null", "integer"]},
    INTEGER,
    INTEGER | {"minimum": -17, "maximum": 1234},
    INTEGER | {"exclusiveMinimum": 2.5, "exclusiveMaximum": 5},
    INTEGER | {"maximum": -1000, "multipleOf": 7},
    NUMBER,
    NUMBER | {"exclusiveMinimum": 0, "exclusiveMaximum": 1},
    NUMBER | {"minimum": -0.015, "maximum": -0.0149},
    NUMBER | {"minimum": 1e12, "multipleOf": 0.25},
    string(),
    string(minLength=5, maxLength=5),
    string(maxLength=100_000),
    string(pattern=r"^[A-Z]{2}-\d+(\.\d\d)?$"),
    string(pattern=r'^(["\\]|[^\x00-\u00ff]){3}$'),
    string(pattern="cat|dog"),
    string(pattern=r"^\S+@\w+\.com$", maxLength=16),
    *(string(format=name) for name in ("date", "time", "email", "ipv4", "ipv6", "uuid")),
    {"enum": ["a", "ab", 'q"\n', 1, 1.5, None, [1], {"k": "v"}]},
    {"type": "string", "enum": ["long", "no", 3], "minLength": 3},
    {"const": {"世界": [True]}},
    array(INTEGER, minItems=3, maxItems=4),
    array(array(NUMBER, minItems=1), minItems=2),
    array({"enum": [1, 2, 3, 4]}, uniqueItems=True, minItems=2, maxItems=3),
    {"type": "array", "prefixItems": [string(maxLength=2), INTEGER], "items": False, "minItems": 1},
    record(),
    record(**{"a b": INTEGER, 'q"': string(), "": {"type": "boolean"}}),
    record(outer=record(inner=record(leaf=array(string(maxLength=3), maxItems=2)))),
    {"type": "object", "properties": dict.fromkeys("abcdefgh", INTEGER), "minProperties": 1},
    {"type": "object", "properties": {"a": string()}, "required": ["b"], "additionalProperties": INTEGER},
    {"type": "object", "propertyNames": {"pattern": "^x[0-9]$"}, "additionalProperties": NUMBER, "maxProperties": 2},
    {"anyOf": [record(a=INTEGER), record(a=string(), b=NUMBER), {"type": "null"}]},
    {"oneOf": [string(maxLength=4), INTEGER]},
    {
        "allOf": [{"properties": {"a": INTEGER}, "required": ["a"]}, {"properties": {"a": {"minimum": 90}}}],
        "type": "object",
    },
    {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
    record(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    {"$ref": "#/definitions/a~1b", "definitions": {"a/b": array({"$ref": "#/definitions/a~1b"}, maxItems=2)}},
    *(model.model_json_schema() for model in MODELS),
]
