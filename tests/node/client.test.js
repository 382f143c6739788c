// The Node SDK against a running server: OPENAI_BASE_URL=... node --test

import assert from "node:assert/strict";
import { test } from "node:test";

import OpenAI from "openai";
import { zodFunction, zodResponseFormat } from "openai/helpers/zod";
import { z } from "zod";

const client = new OpenAI({ apiKey: "none", maxRetries: 0 });
const asking = (content) => ({ model: "any", temperature: 0, messages: [{ role: "user", content }] });

test("a plain request and a stream give the same answer", async () => {
  const request = asking("What is the capital of France?");
  const plain = await client.chat.completions.create(request);
  const pieces = [];
  const stream = client.chat.completions.stream(request).on("content", (piece) => pieces.push(piece));
  assert.equal(await stream.finalContent(), pieces.join(""));
  assert.ok(pieces.length > 3);
  assert.match(plain.choices[0].message.content, /Paris/);
  assert.match(pieces.join(""), /Paris/);
});

for (const stream of [false, true]) {
  test(`runTools calls a function and uses its result, stream=${stream}`, async () => {
    const cities = [];
    const tool = zodFunction({
      name: "get_weather",
      description: "Get the current weather in a city",
      parameters: z.object({ city: z.string() }),
      function: ({ city }) => {
        cities.push(city);
        return { city, temperature_celsius: 23 };
      },
    });
    const runner = client.chat.completions.runTools({ ...asking("What is the weather in Oslo?"), tools: [tool], stream });
    assert.match(await runner.finalContent(), /23/);
    assert.deepEqual(cities, ["Oslo"]);
  });
}

test("an answer keeps to what zod emits", async () => {
  const Person = z.object({
    name: z.string().min(1).max(20),
    email: z.email().max(40),
    born: z.iso.date(),
    id: z.uuid(),
    age: z.number().int().min(18).max(99),
    phone: z.string().regex(/^\d{3}-\d{4}$/).nullable(),
    pet: z.discriminatedUnion("kind", [
      z.object({ kind: z.literal("cat"), lives: z.number().int() }),
      z.object({ kind: z.literal("dog"), tricks: z.array(z.enum(["sit", "beg"])).max(2) }),
    ]),
  });
  const request = { ...asking("Make up a person, in JSON."), response_format: zodResponseFormat(Person, "person") };
  const [choice] = (await client.chat.completions.parse(request)).choices;
  assert.deepEqual(choice.message.parsed, Person.parse(JSON.parse(choice.message.content)));
});
