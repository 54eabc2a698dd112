// Shows the value under the pointer. Text is only ever set with textContent.
(() => {
  if (window.tracelangHover) return; // a notebook has this script once for each result
  window.tracelangHover = true;

  const floating = (name) => Object.assign(document.createElement("div"), { className: `tl ${name}`, hidden: true });
  const [tip, mark] = [floating("tl-tip"), floating("tl-mark")];
  document.body.append(tip, mark);

  function numberAt(packed, index) {
    const start = Math.floor((index * 4) / 3); // each group of four characters holds three bytes
    const bytes = Uint8Array.from(atob(packed.slice(start * 4, start * 4 + 8)), (each) => each.charCodeAt(0));
    return new DataView(bytes.buffer).getFloat32(index * 4 - start * 3, true);
  }

  function shown(number, digits) {
    if (Number.isNaN(number)) return "no value";
    return String(Number.isInteger(number) && Math.abs(number) < 2 ** 24 ? number : Number(number.toPrecision(digits)));
  }

  function describeCell(cells, event) {
    const own = cells.closest(".tl-heatmaps").dataset;
    const [rows, columns] = [JSON.parse(own.rows), JSON.parse(own.columns)];
    const box = cells.getBoundingClientRect();
    const [width, height] = [box.width / columns.length, box.height / rows.length];
    const within = (at, items) => Math.max(0, Math.min(items.length - 1, Math.floor(at)));
    const x = within((event.clientX - box.left) / width, columns);
    const y = within((event.clientY - box.top) / height, rows);
    const index = y * columns.length + x;
    const error = cells.dataset.errors ? numberAt(cells.dataset.errors, index) : NaN;
    const word = cells.querySelector(".tl-words")?.children[index].textContent;
    const place = { left: box.left + x * width, top: box.top + y * height, width, height };
    for (const [side, pixels] of Object.entries(place)) mark.style[side] = `${pixels}px`;
    return [
      cells.parentElement.dataset.title,
      own.rowName && `${own.rowName}: ${rows[y]}`,
      own.columnName && `${own.columnName}: ${columns[x]}`,
      (word ? `${word}: ` : "") + shown(numberAt(cells.dataset.values, index), 6) + (error >= 0 ? ` ± ${shown(error, 2)}` : ""),
    ].filter(Boolean);
  }

  function describeToken(token) {
    token.dataset.tip ??= token.title; // the title serves where scripts do not run, and would now show twice
    token.removeAttribute("title");
    return token.dataset.tip.split("\n");
  }

  function update(event) {
    const [cells, token] = [".tl-cells", ".tl-token"].map((selector) => event.target.closest?.(selector));
    tip.hidden = !cells && !token;
    mark.hidden = !cells;
    if (tip.hidden) return;
    const lines = cells ? describeCell(cells, event) : describeToken(token);
    const value = Object.assign(document.createElement("b"), { textContent: lines.pop() });
    tip.replaceChildren(value, lines.join("\n"));
    tip.style.left = "0";
    const { offsetWidth: width, offsetHeight: height } = tip;
    const above = event.clientY + 16 + height > window.innerHeight;
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, window.innerWidth - width - 20))}px`;
    tip.style.top = `${above ? event.clientY - height - 10 : event.clientY + 16}px`;
  }

  const hide = () => (tip.hidden = mark.hidden = true);
  document.addEventListener("pointermove", update);
  document.addEventListener("pointerdown", update);
  document.addEventListener("scroll", hide, true);
})();
