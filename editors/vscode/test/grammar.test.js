// The TextMate grammar, run by the engine that VS Code uses.
const assert = require("node:assert/strict");
const fs = require("node:fs");
const path = require("node:path");
const { before, test } = require("node:test");
const oniguruma = require("vscode-oniguruma");
const textmate = require("vscode-textmate");

const read = (name) => fs.readFileSync(path.join(__dirname, "../../..", name), "utf8");
let grammar;

before(async () => {
  await oniguruma.loadWASM(fs.readFileSync(require.resolve("vscode-oniguruma/release/onig.wasm")));
  const registry = new textmate.Registry({
    onigLib: Promise.resolve(oniguruma),
    loadGrammar: async () => JSON.parse(read("editors/vscode/syntaxes/tracelang.tmLanguage.json")),
  });
  grammar = await registry.loadGrammar("source.tracelang");
});

/** Each token that has a scope, as "text scope". */
function scopes(text) {
  let state = textmate.INITIAL;
  return text.split("\n").flatMap((line) => {
    const result = grammar.tokenizeLine(line, state);
    state = result.ruleStack;
    assert.equal(state.depth, 1, `a scope runs past the end of: ${line}`);
    return result.tokens
      .filter((token) => token.scopes.length > 1)
      .map((token) => `${line.slice(token.startIndex, token.endIndex)} ${token.scopes.at(-1).replace(".tracelang", "")}`);
  });
}

const CASES = {
  "clean.attention_z[9, head=6] @ -1 <- it": [
    "attention_z support.type.component", "9 constant.numeric", "head variable.parameter", "= keyword.operator",
    "6 constant.numeric", "@ keyword.operator", "- keyword.operator", "1 constant.numeric", "<- keyword.control.write",
    "it variable.language",
  ],
  "0..12 1.5e-3 x2 1_000": [
    "0 constant.numeric", ".. keyword.operator.range", "12 constant.numeric", "1.5e-3 constant.numeric",
    "1_000 constant.numeric",
  ],
  "rows.to layer..model_size": ["to variable.other.property", ".. keyword.operator.range"],
  "def größe(x) # save": ["def keyword.other", "größe entity.name.function", "# save comment.line.number-sign"],
  'f("#\\n\\q': [
    "f entity.name.function.call", '" string.quoted.double', "# string.quoted.double", "\\n constant.character.escape",
    "\\q invalid.illegal.escape",
  ],
};
for (const [text, expected] of Object.entries(CASES)) {
  test(text, () => assert.deepEqual(scopes(text), expected));
}

test("each keyword of the parser and each component of the compiler is coloured", () => {
  const keywords = [...read("grammar/tl.lark").matchAll(/"([a-z]{2,})"/g)].map((found) => found[1]);
  const components = [...read("models/components.py").matchAll(/Component\("(\w+)"/g)].map((found) => found[1]);
  assert.ok(keywords.length > 15 && components.length > 20);
  for (const word of keywords) assert.match(scopes(word).join(), new RegExp(`^${word} (keyword|constant.language)`));
  for (const word of components) assert.deepEqual(scopes(`r.${word}`), [`${word} support.type.component`]);
});

test("nothing in the documents or the standard library is marked invalid", () => {
  for (const folder of ["documents", "stdlib"]) {
    const names = fs.readdirSync(path.join(__dirname, "../../..", folder)).filter((name) => name.endsWith(".tl"));
    assert.ok(names.length > 5);
    for (const name of names) assert.doesNotMatch(scopes(read(`${folder}/${name}`)).join("\n"), / invalid\.illegal/);
  }
});
