package engine

import "github.com/cnimux/cnimux/internal/record"

// The conditions of an allocation, as cnimuxctl and the agent's metrics name them.
const (
	Whole      = "whole"
	HalfMade   = "half-made"
	Stale      = "stale"
	Unseen     = "unknown"
	Unreadable = "unreadable" // its record is
)

// Condition sums up a record that has been judged, and for any but a whole one says why.
func (e Engine) Condition(rec *record.Record, verdict Verdict) (condition, reason string) {
	switch {
	case verdict.Fate == Dead, rec.State == record.Deleting:
		return Stale, verdict.Reason
	case verdict.Fate == Uncertain:
		return Unseen, verdict.Reason
	case verdict.Fate == Displaced, verdict.Fate == Interrupted:
		return HalfMade, verdict.Reason
	case rec.State != record.Ready:
		return HalfMade, "its ADD is running or was killed; the next ADD or DEL undoes it, or gc once its namespace is gone"
	}
	if err := e.Fault(rec); err != nil {
		return HalfMade, err.Error()
	}
	return Whole, ""
}
