for (const article of document.querySelectorAll("article")) {
  const tabs = [...article.querySelectorAll(".code button")];
  const listings = [...article.querySelectorAll(".listing")];

  const reveal = (pane) => {
    const first = pane.querySelector(".chosen");
    if (first) pane.scrollTop = first.offsetTop - pane.clientHeight / 3;
  };

  const show = (shown) => {
    tabs.forEach((tab, index) => tab.setAttribute("aria-pressed", index === shown));
    listings.forEach((listing, index) => (listing.hidden = index !== shown));
    reveal(listings[shown]);
  };

  const choose = (target) => {
    const line = target.closest("[data-line]")?.dataset.line;
    if (line === undefined) return;
    for (const element of article.querySelectorAll("[data-line]")) {
      element.classList.toggle("chosen", element.dataset.line === line);
    }
    for (const pane of article.querySelectorAll("pre")) {
      if (!pane.contains(target)) reveal(pane);
    }
  };

  tabs.forEach((tab, index) => tab.addEventListener("click", () => show(index)));
  article.addEventListener("click", (event) => choose(event.target));
  article.addEventListener("keydown", (event) => event.key === "Enter" && choose(event.target));
  show(tabs.findIndex((tab) => tab.textContent === "scheduled"));
}
