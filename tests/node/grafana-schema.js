// Prints the JSON Schema of a dashboard, made from Grafana's own types.
import { stdout } from "node:process";
import { createGenerator } from "ts-json-schema-generator";

const path = "node_modules/@grafana/schema/dist/types/raw/dashboard/x/types.gen.d.ts";
stdout.write(JSON.stringify(createGenerator({ path, additionalProperties: true, skipTypeCheck: true }).createSchema("Dashboard")));
