"""Tables in, summaries out: means with intervals, the two regimes, rankings and growth rates."""
