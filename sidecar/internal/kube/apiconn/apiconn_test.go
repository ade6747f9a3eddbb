package apiconn

import (
	"net/http"
	"testing"
	"testing/synctest"
	"time"
)

func TestAgeIsBoundedByBothClocks(t *testing.T) {
	const s = time.Second
	for name, test := range map[string]struct{ ahead, noted, stamped, least, most time.Duration }{
		"all agree":            {0, -60 * s, -60 * s, 59 * s, 61 * s},
		"the server is ahead":  {600 * s, 540 * s, -60 * s, 59 * s, 61 * s},
		"the writer is behind": {0, -10 * s, -600 * s, 9 * s, 600 * s},
		"the writer is ahead":  {0, -60 * s, 600 * s, 0, 61 * s},
	} {
		synctest.Test(t, func(t *testing.T) {
			var c Clock
			c.ahead.Store(int64(test.ahead))
			least, most := c.Age(time.Now().Add(test.noted), time.Now().Add(test.stamped))
			if least != test.least || most != test.most {
				t.Errorf("%s: between %s and %s", name, least, most)
			}
		})
	}
}

// A reply answers every request alike.
type reply http.Response

func (r *reply) RoundTrip(*http.Request) (*http.Response, error) { return (*http.Response)(r), nil }

func TestRepliesSetTheClockAndSignalRefusals(t *testing.T) {
	for status, signals := range map[int]int{http.StatusOK: 0, http.StatusForbidden: 1} {
		synctest.Test(t, func(t *testing.T) {
			date := time.Now().Add(time.Hour).UTC().Format(http.TimeFormat)
			c := &Connection{
				Forbidden: make(chan struct{}, 1),
				transport: &reply{StatusCode: status, Header: http.Header{"Date": {date}}, Body: http.NoBody},
			}
			for range 2 { // A signal that nobody takes must not block the next request.
				response, err := c.RoundTrip(&http.Request{})
				if err != nil {
					t.Fatal(err)
				}
				_ = response.Body.Close()
			}
			if ahead := time.Duration(c.ahead.Load()); ahead != time.Hour || len(c.Forbidden) != signals {
				t.Errorf("after status %d, the server is %s ahead, with %d signals", status, ahead, len(c.Forbidden))
			}
		})
	}
}
