// Brings to life the sliders of tools/sliders.py.
for (const slider of document.querySelectorAll(".slider")) {
  const input = slider.querySelector("input");
  const frames = [...slider.querySelectorAll(".frame")];
  const show = () => {
    const current = frames[input.value - 1];
    for (const frame of frames) frame.classList.toggle("shown", frame === current);
    const place = `${input.value} of ${frames.length}`;
    slider.querySelector(".place").textContent = place;
    input.setAttribute("aria-valuetext", `${place}: ${current.querySelector("img").alt}`);
  };
  input.addEventListener("input", show);
  show();
  slider.querySelector(".control").hidden = false;
}
