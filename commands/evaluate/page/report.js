// The videos of one start play together. An episode that succeeds early keeps showing its last frame.
for (const start of document.querySelectorAll(".start")) {
  const videos = [...start.querySelectorAll("video")];
  const button = start.querySelector("button");
  const slider = start.querySelector("input");
  const longest = () => videos.reduce((first, second) => (second.duration > first.duration ? second : first));
  const seek = (seconds) => videos.forEach((video) => (video.currentTime = Math.min(seconds, video.duration || 0)));

  function pause() {
    videos.forEach((video) => video.pause());
    button.textContent = "Play";
  }

  function play() {
    if (longest().currentTime >= longest().duration) seek(0);
    const unfinished = videos.filter((video) => !(video.currentTime >= video.duration));
    unfinished.forEach((video) => video.play().catch(() => {})); // A pause before it has begun rejects the promise.
    button.textContent = "Pause";
  }

  button.addEventListener("click", () => (button.textContent === "Play" ? play() : pause()));
  slider.addEventListener("input", () => {
    pause();
    seek(slider.value * longest().duration);
  });
  for (const video of videos) {
    video.addEventListener("timeupdate", () => {
      if (video === longest() && !video.paused) slider.value = video.currentTime / video.duration;
    });
    video.addEventListener("ended", () => {
      if (video === longest()) pause();
    });
  }
}
