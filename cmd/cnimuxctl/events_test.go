package main

import (
	"testing"
	"time"
)

func TestParseSince(t *testing.T) {
	now := time.Date(2026, 12, 25, 12, 0, 0, 0, time.FixedZone("", 3600))
	for value, want := range map[string]string{
		"90m": "12-25 09:30", "2d": "12-23 11:00", "2026-12-24": "12-23 23:00", "2026-12-24 08:00": "12-24 07:00",
		"2026-12-24T08:00:30": "12-24 07:00", "2026-12-24T08:00:00Z": "12-24 08:00", "2026-12-24 08:00:00-02:00": "12-24 10:00",
		"": "", "7": "", "-1h": "", "d": "", "yesterday": "", "2026-13-01": "",
	} {
		when, err := parseSince(value, now)
		if got := when.UTC().Format("01-02 15:04"); (err != nil) != (want == "") || err == nil && got != want {
			t.Errorf("%q: got %s, %v; want %s", value, got, err, want)
		}
	}
}
