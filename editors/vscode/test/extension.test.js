// The extension's own logic, against stand-ins for VS Code and its language client.
const assert = require("node:assert/strict");
const fs = require("node:fs");
const Module = require("node:module");
const path = require("node:path");
const { test } = require("node:test");
const manifest = require("../package.json");

const uriOf = (file, scheme = "file") => ({
  fsPath: file,
  path: file,
  toString: () => `${scheme}://${file}`,
  with: (change) => uriOf(change.path, change.scheme),
});
const documentOf = (file, languageId, text = "") => ({ uri: uriOf(file), languageId, getText: () => text });

function activated(documents, settings = {}) {
  const seen = { commands: {}, clients: [], tasks: [], shown: [], errors: [] };
  const declared = manifest.contributes.configuration.properties;
  const recorder = class {
    constructor(...args) {
      this.args = args;
    }
    fire() {}
  };
  const vscode = {
    EventEmitter: recorder,
    ProcessExecution: recorder,
    Task: recorder,
    TaskScope: {},
    ViewColumn: {},
    Uri: { parse: (text) => uriOf(text.replace("file://", "")) },
    tasks: { executeTask: (task) => seen.tasks.push(task.args[4].args) },
    commands: {
      registerCommand: (name, action) => (seen.commands[name] = action),
      executeCommand: (name, ...args) => seen.clients.at(-1).options.middleware.executeCommand(name, args, () => "the plan"),
    },
    window: {
      activeTextEditor: { document: documents[0] },
      showErrorMessage: (message) => seen.errors.push(message),
      showTextDocument: (uri) => seen.shown.push(seen.provider.provideTextDocumentContent(uri)),
    },
    workspace: {
      workspaceFolders: [{ uri: uriOf("/project") }],
      textDocuments: documents,
      getConfiguration: () => ({ get: (name) => settings[name] ?? declared[`tracelang.${name}`].default }),
      openTextDocument: async (uri) => documents.find((each) => each.uri === uri),
      registerTextDocumentContentProvider: (_, provider) => (seen.provider = provider),
      onDidOpenTextDocument() {},
      onDidSaveTextDocument() {},
      onDidChangeConfiguration() {},
    },
  };
  class LanguageClient {
    constructor(_id, _name, server, options) {
      seen.clients.push({ server, options });
    }
    async start() {}
  }
  const load = Module._load;
  const standIns = { vscode, "vscode-languageclient/node": { LanguageClient } };
  Module._load = (name, ...rest) => standIns[name] ?? load(name, ...rest);
  delete require.cache[require.resolve("../src/extension")];
  require("../src/extension").activate({ subscriptions: [] });
  Module._load = load;
  return seen;
}

test("the manifest names files and commands that exist", () => {
  const { languages, grammars, jsonValidation, commands } = manifest.contributes;
  const files = [manifest.main, languages[0].configuration, grammars[0].path, ...jsonValidation.map((each) => each.url)];
  assert.deepEqual(files.filter((file) => !fs.existsSync(path.join(__dirname, "..", file))), []);
  assert.deepEqual(Object.keys(activated([]).commands), commands.map((each) => each.command));
});

test("the server starts for a document, and not for any JSON file", () => {
  assert.equal(activated([documentOf("/project/package.json", "json", '{"name": "x"}')]).clients.length, 0);
  const { clients } = activated([documentOf("/project/a.json", "json", '{"sites": {}}'), documentOf("/project/a.tl", "tracelang")]);
  assert.deepEqual(clients.map(({ server }) => [server.command, server.args]), [["tracelang", ["lsp"]]]);
});

test("explain opens the server's text", async () => {
  const seen = activated([documentOf("/project/a.tl", "tracelang")]);
  await seen.commands["tracelang.explain"]();
  assert.deepEqual(seen.shown, ["the plan"]);
});

test("run saves first, and passes the settings on", async () => {
  let canSave = false;
  const document = { ...documentOf("/project/my $heads.tl", "tracelang"), isDirty: true, save: async () => canSave };
  const seen = activated([document], { path: "env/tracelang", dataRoot: "tables" });
  await seen.commands["tracelang.run"]();
  assert.deepEqual([seen.tasks.length, seen.errors.length], [0, 1]);
  canSave = true;
  await seen.commands["tracelang.run"]();
  const args = ["run", "/project/my $heads.tl", "--out", "out/my $heads", "--engine", "hooks", "--data-root", "tables"];
  assert.deepEqual(seen.tasks, [["/project/env/tracelang", args, { cwd: "/project" }]]);
});
