package mover

import (
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"math/big"
	"os"
	"path/filepath"
	"time"
)

// serverName is in every key's certificate. Trust rests on the key, which only one move's pods have.
const serverName = "mover"

// NewHalf returns one half of a key for one move, with which its movers know each other.
func NewHalf() []byte { return []byte(rand.Text()) }

// loadKey derives the key from the halves in dir.
func loadKey(dir string) (ed25519.PrivateKey, error) {
	secret, err := os.ReadFile(filepath.Join(dir, SecretHalf))
	if err != nil {
		return nil, err
	}
	salt, err := os.ReadFile(filepath.Join(dir, RecordHalf))
	if err != nil {
		return nil, err
	}
	seed, err := hkdf.Key(sha256.New, secret, salt, serverName, ed25519.SeedSize)
	if err != nil {
		return nil, err
	}
	return ed25519.NewKeyFromSeed(seed), nil
}

// certify gives the same certificate at both ends. The key ends with its move, so the dates exclude nothing.
func certify(key ed25519.PrivateKey) (*x509.Certificate, error) {
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1),
		DNSNames:     []string{serverName},
		NotBefore:    time.Unix(0, 0),
		NotAfter:     time.Date(9999, time.January, 1, 0, 0, 0, 0, time.UTC),
		ExtKeyUsage:  []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	return x509.ParseCertificate(der)
}

// tlsConfig serves both ends. The pass's name is the protocol, so the handshake fails unless they agree on it.
func (p Pass) tlsConfig() (*tls.Config, error) {
	key, err := loadKey(p.KeyDir)
	if err != nil {
		return nil, fmt.Errorf("load the move's key: %w", err)
	}
	certificate, err := certify(key)
	if err != nil {
		return nil, fmt.Errorf("certify the move's key: %w", err)
	}
	peers := x509.NewCertPool()
	peers.AddCert(certificate)
	return &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{certificate.Raw}, PrivateKey: key}},
		MinVersion:   tls.VersionTLS13, ServerName: serverName, NextProtos: []string{p.Name},
		RootCAs: peers, ClientCAs: peers, ClientAuth: tls.RequireAndVerifyClientCert, DynamicRecordSizingDisabled: true,
	}, nil
}

// pump copies a stream in large pieces. io.Copy would let either end choose small ones.
func pump(to io.Writer, from io.Reader) error {
	_, err := io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, make([]byte, 256<<10))
	return err
}
