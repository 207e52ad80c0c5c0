const boards = [...document.querySelectorAll(".board")];
const chooser = document.querySelector("#board");

function showBoard() {
  boards.forEach((board, index) => (board.hidden = index !== chooser.selectedIndex));
  // Drawn only now, since a hidden chart has no width.
  for (const place of boards[chooser.selectedIndex].querySelectorAll(".chart")) {
    const chart = JSON.parse(place.dataset.chart);
    const layout = { margin: { t: 10, r: 10, b: 40, l: 40 }, font: { family: "system-ui, sans-serif" }, ...chart.layout };
    Plotly.newPlot(place, chart.data, layout, { responsive: true, displayModeBar: false });
  }
}

function sortBy(header) {
  const body = header.closest("table").tBodies[0];
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of header.parentElement.children) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const keyed = [...body.rows].map((row) => {
    const cell = row.cells[header.cellIndex];
    return [cell.dataset.value ?? cell.textContent.trim(), row];
  });
  const alphabet = new Intl.Collator(undefined, { numeric: true });
  // Empty cells come last either way.
  keyed.sort(([a], [b]) => (a === "") - (b === "") || sign * (a - b || alphabet.compare(a, b)));
  for (const [, row] of keyed) body.append(row);
}

function filter(card) {
  const wanted = [...card.querySelectorAll("[data-filter]")].filter((choice) => choice.value);
  for (const row of card.querySelectorAll("tbody tr")) {
    row.hidden = wanted.some((choice) => row.dataset[choice.dataset.filter] !== choice.value);
  }
}

function showRecipe(button) {
  const dialog = document.querySelector("dialog");
  dialog.querySelector("pre").textContent = JSON.stringify(JSON.parse(button.dataset.recipe), null, 2);
  dialog.showModal();
}

document.addEventListener("click", ({ target }) => {
  if (target.closest("th")) sortBy(target.closest("th"));
  if (target.matches("button.recipe")) showRecipe(target);
});
document.addEventListener("change", ({ target }) => (target === chooser ? showBoard() : filter(target.closest(".card"))));
showBoard();
