// Back and Forward. Each jump within the page makes an entry in the history, and each entry remembers its method.
// These are the links that were followed, so that Back can give the keyboard its place again.
const departures = [];

function jump(link, arrive) {
  history.replaceState({ method: chosenMethod, departure: departures.push(link) - 1 }, "");
  history.pushState({ method: chosenMethod }, "");
  arrive();
}

// The browser itself restores how far the page was scrolled. It leaves the switch alone, which has autocomplete="off".
function showEntry() {
  const radios = all("#switch input"), radio = radios.find(one => one.value === history.state?.method) ?? radios[0];
  if (radio) radio.checked = true;
  if (radio && radio.value !== chosenMethod) chooseMethod(radio.value);
  departures[history.state?.departure]?.focus({ preventScroll: true });
}

for (const radio of all("#switch input")) {
  radio.onchange = () => {
    chooseMethod(radio.value);
    history.replaceState({ method: chosenMethod }, "");
  };
}

// In a notebook's frame, following a link to a section would load the notebook's own address.
for (const link of all("nav a")) {
  link.onclick = event => {
    event.preventDefault();
    const heading = document.querySelector(`${link.getAttribute("href")} h2`);
    heading.tabIndex = -1;
    jump(link, () => {
      heading.focus({ preventScroll: true });
      heading.scrollIntoView();
    });
  };
}

addEventListener("popstate", showEntry);
showEntry();
