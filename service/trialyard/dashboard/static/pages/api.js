// The API reference, drawn from the OpenAPI document.

import { url } from "../api.js";
import { collapsible } from "../controls.js";
import { h } from "../dom.js";
import { sentence } from "../format.js";
import { card, command, heading, loaded, muted, table } from "../widgets.js";

export function apiPage(view) {
  const draw = ({ paths, components }) => {
    const operations = Object.entries(paths).flatMap(([route, methods]) =>
      Object.entries(methods).map(([method, about]) => ({ ...about, route, method })),
    );
    const groups = Object.entries(Object.groupBy(operations, ({ tags }) => tags[0]));
    const entry = (each) => operation(view, each, components.schemas);
    return groups.map(([tag, group]) => card(sentence(tag), h(".folds", group.map(entry))));
  };
  return [
    heading(view, "REST API", {
      below: "Every /v1 route needs a key. Errors are RFC 9457 problem documents.",
      actions: h("a.button", { href: url("/openapi.json") }, "openapi.json"),
    }),
    command(`curl -H "Authorization: Bearer $TRIALYARD_API_KEY" ${location.origin}/v1/jobs`),
    loaded(view.get("/openapi.json"), draw),
  ];
}

function operation(view, { route, method, summary, description, parameters = [], requestBody, responses }, schemas) {
  const key = `${method} ${route}`;
  const body = (label, message) =>
    Object.entries(message?.content ?? {}).map(([media, { schema = {} }]) => [
      h("h3", label, muted(` ${media}`)),
      objectFields(view, schema, schemas, `${key} ${label}`),
    ]);
  const given = parameters.map((each) => ({ ...each.schema, ...each, name: `${each.name} (${each.in})` }));
  return collapsible(
    view,
    key,
    [h("span.badge.method", method.toUpperCase()), h("code", route), muted(summary)],
    () => [
      description && h("p", description),
      given.length > 0 && [h("h3", "Parameters"), fields(view, given, schemas, key)],
      body("Body", requestBody),
      body("Answer", responses[201] ?? responses[202] ?? responses[200]),
    ],
  );
}

const nameOf = (schema) => schema.$ref?.split("/").at(-1);
const nested = (schema) => [schema, ...[schema.anyOf ?? [], schema.items ?? []].flat().flatMap(nested)];

function typeOf(schema, schemas) {
  const target = schemas[nameOf(schema)];
  if (target) return target.enum ? typeOf(target, schemas) : target.title;
  if (schema.anyOf) return schema.anyOf.map((each) => typeOf(each, schemas)).join(" | ");
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" | ");
  return schema.items ? `[${typeOf(schema.items, schemas)}]` : (schema.format ?? schema.type ?? "any");
}

const objectIn = (schema, schemas) =>
  nested(schema)
    .map((each) => schemas[nameOf(each)])
    .find((each) => each?.properties);

function objectFields(view, schema, schemas, key) {
  const object = objectIn(schema, schemas);
  const row = ([name, each]) => ({ ...each, name, required: object.required?.includes(name) });
  return object && fields(view, Object.entries(object.properties).map(row), schemas, key);
}

function fields(view, rows, schemas, key) {
  const type = (row) => {
    const name = h("code", typeOf(row, schemas));
    const at = `${key} ${row.name}`;
    return objectIn(row, schemas) ? collapsible(view, at, name, () => objectFields(view, row, schemas, at)) : name;
  };
  const meaning = (row) => [row.description, row.default != null && muted(` Default: ${JSON.stringify(row.default)}.`)];
  const columns = [
    ["Name", (row) => [h("code", row.name), row.required && muted(" required")], "nowrap"],
    ["Type", type],
    ["Meaning", meaning],
  ];
  return table(columns, rows);
}
