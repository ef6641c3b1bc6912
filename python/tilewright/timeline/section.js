for (const root of document.querySelectorAll(".timeline")) {
  const [AXIS, NAME, REGION, BAR, GAP] = [20, 18, 16, 24, 6];
  const [canvas, picker, detail] = ["canvas", "select", ".detail"].map((s) => root.querySelector(s));
  const { simulated, sites, tracks } = JSON.parse(root.querySelector("script").textContent);
  const links = root.querySelectorAll("[hidden] > a");
  const pen = canvas.getContext("2d");
  let rows, names, whole, from, to, drag;

  const spell = (time, step = 1) => {
    if (simulated) return `${Math.round(time)} steps`;
    return `${(time / 1000).toFixed(Math.max(0, Math.ceil(3 - Math.log10(step))))} µs`;
  };

  const barsOf = (track) => {
    let time = track.steps[0];
    const bars = track.sites.map((site, index) => {
      return { ...sites[site], site, start: time, end: (time += track.steps[index + 1]) };
    });
    const gap = { kind: "gap", title: "not recorded", regions: [], start: time, end: track.end };
    return track.end > time ? [...bars, gap] : bars;
  };

  // Neighbouring bars that are in the same region at this depth become one.
  const regionsOf = (bars, depth) => {
    const found = [];
    let last;
    for (const { regions, start, end } of bars) {
      const path = depth < regions.length && JSON.stringify(regions.slice(0, depth + 1));
      if (path && path === last) found.at(-1).end = end;
      else if (path) found.push({ kind: "region", title: regions[depth], regions: [], start, end });
      last = path;
    }
    return found;
  };

  const showBlock = () => {
    let top = AXIS;
    [rows, names, whole] = [[], [], [Infinity, 0]];
    for (const track of tracks.filter(({ block }) => block === Number(picker.value))) {
      const bars = barsOf(track);
      names.push({ top, text: track.name });
      top += NAME;
      for (let depth = 0, regions; (regions = regionsOf(bars, depth)).length; depth++) {
        rows.push({ top, height: REGION - 1, bars: regions });
        top += REGION;
      }
      rows.push({ top, height: BAR, bars });
      top += BAR + GAP;
      whole = [Math.min(whole[0], track.steps[0]), Math.max(whole[1], track.end)];
    }
    canvas.style.height = `${top}px`;
    view(whole[0], Infinity);
  };

  const firstAfter = (bars, time) => {
    let [low, high] = [0, bars.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (bars[middle].end <= time) low = middle + 1;
      else high = middle;
    }
    return low;
  };

  // Where bars are narrower than a pixel, its column is split by the time that each kind has in it.
  const drawRow = ({ top, height, bars }, colours, scale, width) => {
    const columns = {};
    const wide = [];
    for (let index = firstAfter(bars, from); bars[index]?.start < to; index++) {
      const { kind, start, end, title } = bars[index];
      const [left, right] = [Math.max((start - from) * scale, 0), Math.min((end - from) * scale, width)];
      const shares = (columns[kind] ??= new Float32Array(width + 1));
      for (let x = Math.floor(left); x < right; x++) shares[x] += Math.min(right, x + 1) - Math.max(left, x);
      if (right - left > 8) wide.push([title, left, right]);
    }
    const filled = new Float32Array(width + 1);
    for (const kind in colours) {
      pen.fillStyle = colours[kind];
      columns[kind]?.forEach((share, x) => {
        pen.fillRect(x, top + filled[x] * height, 1, share * height);
        filled[x] += share;
      });
    }
    pen.fillStyle = "#1d2430";
    for (const [title, left, right] of wide) {
      pen.clearRect(Math.round(left), top, 1, height);
      if (right - left < 40) continue;
      pen.save();
      pen.beginPath();
      pen.rect(left, top, right - left - 2, height);
      pen.clip();
      pen.fillText(title, left + 4, top + height / 2 + 4);
      pen.restore();
    }
  };

  const draw = () => {
    const [width, height] = [canvas.clientWidth, canvas.clientHeight];
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "12px system-ui, sans-serif";
    const scale = width / (to - from);
    const colours = { gap: "#9aa4b4" };
    for (const key of root.querySelectorAll("header i")) {
      colours[key.className] = getComputedStyle(key).backgroundColor;
    }
    rows.forEach((row) => drawRow(row, colours, scale, width));
    pen.fillStyle = getComputedStyle(root).color;
    names.forEach(({ top, text }) => pen.fillText(text, 0, top + 13));
    const least = Math.max(100 / scale, 1);
    const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(least))).find((n) => n >= least);
    for (let time = Math.ceil(from / step) * step; time < to; time += step) {
      pen.fillRect((time - from) * scale, 2, 1, 14);
      pen.fillText(spell(time, step), (time - from) * scale + 4, 13);
    }
  };

  const view = (start, length) => {
    length = Math.max(Math.min(length, whole[1] - whole[0]), 10);
    from = Math.max(Math.min(start, whole[1] - length), whole[0]);
    to = from + length;
    draw();
  };

  const zoom = (factor, at = 0.5) => view(from + (to - from) * at * (1 - factor), (to - from) * factor);
  const move = (share) => view(from + (to - from) * share, to - from);

  const barAt = ({ offsetX, offsetY }) => {
    const time = from + ((to - from) * offsetX) / canvas.clientWidth;
    const bars = rows.find(({ top, height }) => top <= offsetY && offsetY < top + height)?.bars ?? [];
    const bar = bars[firstAfter(bars, time)];
    return bar?.start <= time ? bar : undefined;
  };

  const describe = (bar) => {
    if (!bar) return;
    const inside = bar.regions.length ? `, in ${bar.regions.join("/")}` : "";
    detail.innerText = `${bar.title}${inside}: ${spell(bar.end - bar.start)} from ${spell(bar.start)}\n${bar.code ?? ""}`;
  };

  canvas.addEventListener("pointerdown", ({ offsetX }) => (drag = { x: offsetX, far: 0 }));
  canvas.addEventListener("pointermove", (event) => {
    if (!event.buttons || !drag) return describe(barAt(event));
    move((drag.x - event.offsetX) / canvas.clientWidth);
    drag = { x: event.offsetX, far: drag.far + Math.abs(drag.x - event.offsetX) };
  });
  canvas.addEventListener("click", (event) => {
    if (drag?.far > 3) return;
    describe(barAt(event));
    links[barAt(event)?.site]?.click();
  });
  canvas.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(Math.exp(event.deltaY / 200), event.offsetX / canvas.clientWidth);
  }, { passive: false });
  const keys = { "+": () => zoom(0.5), "-": () => zoom(2), ArrowLeft: () => move(-0.25), ArrowRight: () => move(0.25) };
  canvas.addEventListener("keydown", ({ key }) => keys[key]?.());
  root.querySelector(".in").addEventListener("click", () => zoom(0.25));
  root.querySelector(".out").addEventListener("click", () => zoom(4));
  root.querySelector(".all").addEventListener("click", () => view(whole[0], Infinity));
  picker.addEventListener("change", showBlock);
  showBlock();
  new ResizeObserver(draw).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
}
