// Starts `tracelang lsp`, and adds the commands that explain and run a document.
const fs = require("node:fs");
const path = require("node:path");
const vscode = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

const SERVER_EXPLAIN = "tracelang.explainDocument";
const EXPLANATIONS = "tracelang-explain";

let client;

const setting = (name) => vscode.workspace.getConfiguration("tracelang").get(name);
const workspaceFolder = () => vscode.workspace.workspaceFolders?.[0].uri.fsPath;

function program() {
  const folder = workspaceFolder() ?? "";
  const chosen = setting("path");
  if (chosen) return /[\\/]/.test(chosen) ? path.resolve(folder, chosen) : chosen;
  const own = path.join(folder, ".venv", process.platform === "win32" ? "Scripts/tracelang.exe" : "bin/tracelang");
  return folder && fs.existsSync(own) ? own : "tracelang";
}

// Starting Python for every project that has a JSON file would be rude. The server makes the exact test.
const mayBeOurs = (document) =>
  document.languageId === "tracelang" ||
  (document.languageId === "json" && /"(interventions|intervened_models|roles|sites)"\s*:/.test(document.getText()));

function start(showExplanation) {
  const command = program();
  client = new LanguageClient(
    "tracelang",
    "Tracelang",
    { command, args: ["lsp"], options: { cwd: workspaceFolder() } },
    {
      documentSelector: ["tracelang", "json"].flatMap((language) =>
        ["file", "untitled"].map((scheme) => ({ language, scheme })),
      ),
      initializationOptions: { dataRoot: setting("dataRoot"), engine: setting("engine"), showsExplanations: true },
      middleware: {
        async executeCommand(name, args, next) {
          const result = await next(name, args);
          if (name === SERVER_EXPLAIN && result) await showExplanation(vscode.Uri.parse(args[0]), result);
          return result;
        },
      },
    },
  );
  return client.start().catch(() => {
    vscode.window.showErrorMessage(`Cannot start ${command}. Install Tracelang, or set tracelang.path to the program.`);
  });
}

async function deactivate() {
  const stopping = client;
  client = undefined;
  if (stopping?.isRunning()) await stopping.stop();
}

async function run(uri) {
  const document = await vscode.workspace.openTextDocument(uri);
  if (document.isUntitled) return vscode.window.showErrorMessage("Save the document to a file first.");
  // The run reads files, and the libraries that the document imports may have unsaved changes too.
  const unsaved = vscode.workspace.textDocuments.filter(
    (each) => each.isDirty && !each.isUntitled && (each === document || each.languageId === "tracelang"),
  );
  for (const each of unsaved) {
    if (!(await each.save())) return vscode.window.showErrorMessage(`Not run: ${each.uri.fsPath} could not be saved.`);
  }
  const { dir, name, base } = path.parse(uri.fsPath);
  const args = ["run", uri.fsPath, "--out", path.join(setting("out"), name), "--engine", setting("engine")];
  if (setting("dataRoot")) args.push("--data-root", setting("dataRoot"));
  // A process, not a shell, so that no path needs quoting.
  const execution = new vscode.ProcessExecution(program(), args, { cwd: workspaceFolder() ?? dir });
  const definition = { type: "tracelang", document: uri.fsPath };
  return vscode.tasks.executeTask(
    new vscode.Task(definition, vscode.TaskScope.Workspace, `run ${base}`, "tracelang", execution),
  );
}

function activate(context) {
  const explanations = new Map();
  const changed = new vscode.EventEmitter();
  let started;

  async function showExplanation(of, text) {
    const uri = of.with({ scheme: EXPLANATIONS, path: `${of.path}.txt` });
    explanations.set(uri.toString(), text);
    changed.fire(uri);
    await vscode.window.showTextDocument(uri, { viewColumn: vscode.ViewColumn.Beside, preserveFocus: true });
  }

  const ensureStarted = () => (started ??= start(showExplanation));
  const startIfOurs = (document) => !started && mayBeOurs(document) && ensureStarted();

  async function restart() {
    await started;
    await deactivate();
    started = undefined;
    return ensureStarted();
  }

  async function explain(uri) {
    await ensureStarted();
    return vscode.commands.executeCommand(SERVER_EXPLAIN, uri.toString());
  }

  const onDocument = (action) => (given) => {
    const uri = given ?? vscode.window.activeTextEditor?.document.uri;
    return uri ? action(uri) : vscode.window.showErrorMessage("Open a Tracelang document first.");
  };

  context.subscriptions.push(
    changed,
    vscode.workspace.registerTextDocumentContentProvider(EXPLANATIONS, {
      onDidChange: changed.event,
      provideTextDocumentContent: (uri) => explanations.get(uri.toString()),
    }),
    vscode.commands.registerCommand("tracelang.explain", onDocument(explain)),
    vscode.commands.registerCommand("tracelang.run", onDocument(run)),
    vscode.commands.registerCommand("tracelang.restart", restart),
    vscode.workspace.onDidOpenTextDocument(startIfOurs),
    vscode.workspace.onDidSaveTextDocument(startIfOurs),
    vscode.workspace.onDidChangeConfiguration((event) => started && event.affectsConfiguration("tracelang") && restart()),
  );
  vscode.workspace.textDocuments.forEach(startIfOurs);
}

module.exports = { activate, deactivate };
