"""The tables, trees and toolbars around the plots."""
