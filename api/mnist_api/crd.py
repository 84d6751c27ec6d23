"""The CustomResourceDefinition, made from the spec and status models."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from mnist_api.model import Input, Json
from mnist_api.names import ARGO_KEEP, GROUP, KIND, PLURAL, SHORT_NAME, VERSION
from mnist_api.spec import Spec
from mnist_api.status import Status

# Without it, Flux would take a run that the operator has not seen yet for a healthy one.
UNSEEN = {"observedGeneration": -1}
_COLUMNS = (
    ("Phase", "string", ".status.phase", 0),
    ("Ready", "string", ".status.display.ready", 0),
    ("Epoch", "string", ".status.display.epoch", 0),
    ("Step", "string", ".status.display.step", 0),
    ("Steps/s", "string", ".status.display.stepsPerSecond", 0),
    ("Loss", "string", ".status.display.loss", 0),
    ("Accuracy", "string", ".status.display.accuracy", 0),
    ("ETA", "string", ".status.display.eta", 0),
    ("Restarts", "integer", ".status.restarts", 0),
    ("Reason", "string", ".status.reason", 0),
    ("Finding", "string", ".status.display.finding", 0),
    ("Age", "date", ".metadata.creationTimestamp", 0),
    ("Engine", "string", ".spec.engine", 1),
    ("Throughput", "string", ".status.display.throughput", 1),
    ("Message", "string", ".status.message", 1),
)


def _version() -> Json:
    schema = {
        "type": "object",
        "description": "A distributed PyTorch training run that survives failures and explains itself.",
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": {
                "description": "What to train, and where.",
                "default": {},
                **_fractions_as_rules(schema_of(Spec)),
            },
            "status": {
                "description": "How far the run is, or why it is not moving.",
                "default": UNSEEN,
                **schema_of(Status),
            },
        },
    }
    return {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {
            "status": {},
            "scale": {
                "specReplicasPath": ".spec.workers",
                "statusReplicasPath": ".status.workers",
                "labelSelectorPath": ".status.selector",
            },
        },
        "additionalPrinterColumns": [
            {"name": name, "type": kind, "jsonPath": path, "priority": wide}
            for name, kind, path, wide in _COLUMNS
        ],
        "schema": {"openAPIV3Schema": schema},
    }


def custom_resource_definition() -> Json:
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{PLURAL}.{GROUP}",
            # Deleting the definition would delete every run.
            "annotations": {"helm.sh/resource-policy": "keep", **ARGO_KEEP},
        },
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": [SHORT_NAME]},
            "versions": [_version()],
        },
    }


def _fractions_as_rules(schema: Json) -> Json:
    """Given a whole number, the API server would misquote a maximum of 0.5 as 0."""
    for field in schema.get("properties", {}).values():
        _fractions_as_rules(field)
    if schema.get("maximum", 0) % 1 and not schema.get("exclusiveMaximum"):
        most = schema.pop("maximum")
        rule = {"rule": f"self <= {most}", "message": f"should be less than or equal to {most}"}
        schema["x-kubernetes-validations"] = [rule]
    return schema


def schema_of(model: type[BaseModel]) -> Json:
    """The model's JSON Schema in the structural form that Kubernetes demands."""
    schema = model.model_json_schema(schema_generator=_WithRules)
    return _structural(schema, schema.get("$defs", {}), defaults=issubclass(model, Input))


class _WithRules(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        generated = super().model_schema(schema)
        model = schema["cls"]
        if issubclass(model, Input) and model.rules:
            rules = [{"rule": rule.cel, "message": rule.message} for rule in model.rules]
            generated["x-kubernetes-validations"] = rules
        # An absent object defaults to {}, so that its own defaults and rules apply.
        for field in model.model_fields.values():
            if isinstance(field.default_factory, type) and issubclass(field.default_factory, Input):
                generated["properties"][field.alias]["default"] = {}
        return generated


def _inlined(schema: Json, definitions: Json) -> Json:
    """Resolves a reference, a choice of types and a choice of words into the schema itself."""
    schema = dict(schema)
    if "anyOf" in schema:
        choice, *others = (choice for choice in schema.pop("anyOf") if choice != {"type": "null"})
        # A structural schema has no field of two types, so the operator alone checks those.
        schema = ({"x-kubernetes-preserve-unknown-fields": True} if others else choice) | schema
    if "$ref" in schema:
        schema = definitions[schema.pop("$ref").rpartition("/")[2]] | schema
    if (choices := schema.pop("choices", None)) and "description" in schema:
        schema["description"] += f" One of {', '.join(choices)}, in any letter case."
    return schema


def _structural(schema: Json, definitions: Json, *, defaults: bool) -> Json:
    schema = _inlined(schema, definitions)

    def nested(child: Json) -> Json:
        return _structural(child, definitions, defaults=defaults)

    result: Json = {}
    for key, value in schema.items():
        match key:
            case "description":
                result[key] = " ".join(value.split())
            case "properties":
                result[key] = {name: nested(child) for name, child in value.items()}
            case "items":
                result[key] = nested(value)
            case "additionalProperties" if value is True:
                result["x-kubernetes-preserve-unknown-fields"] = True
            case "additionalProperties" if value:
                result[key] = nested(value)
            case "const":
                result["enum"] = [value]
            case "exclusiveMinimum" | "exclusiveMaximum":
                result |= {key.removeprefix("exclusive").lower(): value, key: True}
            case "default" if defaults and _worth_storing(value, schema):
                result[key] = value
            case "title" | "$defs" | "additionalProperties" | "default":
                pass
            case _:
                result[key] = value
    return result


def _worth_storing(default: Any, schema: Json) -> bool:
    return ("properties" in schema and default == {}) or default not in (None, [], {})
